"""Small dense algebra. Decompositions are of topics x topics matrices, so they run on the CPU in float64."""

import torch

_LOST_RANK = 1e-6
"""Of a variance, as a share of the largest: float32 products leave nothing below it."""
_MAX_TURNS, _SETTLED = 60, 1e-4


def principal(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The singular values and right singular vectors of a tall matrix, strongest first."""
    variances, vectors = torch.linalg.eigh((matrix.T @ matrix).cpu().double())
    return variances.clamp_min(0).sqrt().flip(0).to(matrix), vectors.flip(1).to(matrix)


def inverse_lengths(lengths: torch.Tensor) -> torch.Tensor:
    """Of singular values in falling order, with zeros for lost rank."""
    return torch.where(lengths > _LOST_RANK**0.5 * lengths[:1], 1 / lengths, 0)


def orthonormal(matrix: torch.Tensor) -> torch.Tensor:
    """Orthonormal columns with the same span. Lost rank gives zeros."""
    lengths, vectors = principal(matrix)
    return matrix @ (vectors * inverse_lengths(lengths))


def least_squares(design: torch.Tensor, targets: torch.Tensor, ridge: float = 0.0) -> torch.Tensor:
    """The shortest coefficients that fit best, with `ridge` per row added to each column's square."""
    gram = (design.T @ design).cpu().double() + ridge * len(design) * torch.eye(design.shape[1])
    return torch.linalg.pinv(gram, rtol=_LOST_RANK, hermitian=True).to(design) @ (design.T @ targets)


def with_constant(matrix: torch.Tensor) -> torch.Tensor:
    """With a last column of ones."""
    return torch.nn.functional.pad(matrix, (0, 1), value=1.0)


def sparse_rotation(matrix: torch.Tensor) -> torch.Tensor:
    """The rotation that gives each column a few large positive entries.

    Varimax finds the axes, and the third moment of the positive part then settles them and their signs.
    """

    def turned(rotation: torch.Tensor, *, positive: bool) -> torch.Tensor:
        for _ in range(_MAX_TURNS if matrix.shape[1] > 1 else 0):
            columns = matrix @ rotation
            if positive:
                slope = columns.relu_().square_()
            else:
                squares = columns.square()
                slope = columns.mul_(squares.sub_(squares.mean(0)))
            left, _, right = torch.linalg.svd((matrix.T @ slope).cpu().double())
            previous, rotation = rotation, (left @ right).to(matrix)
            if (rotation * previous).sum(0).min() > 1 - _SETTLED:
                break
        return rotation

    rotation = turned(torch.eye(matrix.shape[1]).to(matrix), positive=False)
    return turned(rotation * torch.where((matrix @ rotation).pow(3).sum(0) < 0, -1, 1), positive=True)


def spread_rows(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """The rows where the mask `places` is true, and zeros elsewhere."""
    return values.new_zeros(len(places), *values.shape[1:]).index_put_((places,), values)
