"""What every job of the speed benchmark needs, in either environment."""

import json
import re
import sys
import time
from pathlib import Path


def gigabytes(field="VmHWM"):
    """The process's peak memory, or with `VmRSS` its present memory."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def epoch_clock(callback_class):
    """A callback whose `seconds()` is the mean time of an epoch, without the slow first one."""

    class Clock(callback_class):
        def __init__(self):
            self.ends = []

        def on_train_epoch_end(self, *_):
            self.ends.append(time.perf_counter())

        def seconds(self):
            return (self.ends[-1] - self.ends[0]) / (len(self.ends) - 1)

    return Clock()


def serve(jobs):
    """Run the job that the command line names, and write its figures."""
    name, request, destination = sys.argv[1:]
    arguments = json.loads(request)
    result = jobs[name](Path(arguments.pop("cache")), **arguments) or {}
    Path(destination).write_text(
        json.dumps({name: float(value) for name, value in result.items()} | {"peak GB": gigabytes()})
    )
