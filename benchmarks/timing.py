"""Time and memory measurements that the benchmarks share."""

import os
import statistics
import subprocess
import sys
import time

# A child process inherits its parent's peak memory, so this small process runs between the benchmark and the command.
MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.monotonic()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.monotonic() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
MAX_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


def measure_command(*arguments, thread_count=None):
    """Run `rcnn` as a process, and return its duration and its peak memory."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(thread_count)} if thread_count else {})
    command = [sys.executable, "-c", MEASUREMENT_SCRIPT, sys.executable, "-m", "rcnn", *map(str, arguments)]
    seconds, max_rss = map(float, subprocess.check_output(command, env=environment).split())
    return {"seconds": seconds, "peak_gigabytes": max_rss * MAX_RSS_UNIT_BYTES / 1e9}


def measure_latencies(functions, inputs, pause_seconds=0.0):
    """Return the median milliseconds of each of the named `functions` over `inputs`, after one warm-up call.

    The calls are interleaved, so that a change in the machine's speed affects all functions equally.
    `pause_seconds` before each call lets the previous function's threads stop spinning.
    """
    durations = {name: [] for name in functions}
    for item in [inputs[0], *inputs]:
        for name, function in functions.items():
            time.sleep(pause_seconds)
            start_time = time.perf_counter()
            function(item)
            durations[name].append(time.perf_counter() - start_time)
    return {name: 1000 * statistics.median(seconds[1:]) for name, seconds in durations.items()}


def print_latencies(title, latencies):
    """Print one line, with each function's speed-up over the first."""
    baseline = next(iter(latencies.values()))
    columns = [f"{name} {latency:,.1f} ms ({baseline / latency:.2f}x)" for name, latency in latencies.items()]
    print(title, *columns, sep="; ", flush=True)
