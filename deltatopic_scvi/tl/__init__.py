"""Analyses of topics, on AnnData and DataFrames from any topic model."""
