"""What starting a program costs through `sh`, beside the runner that the hot path uses."""

import statistics
import time

import csi_driver.cli.serve  # noqa: F401  (The cost of a fork depends on what is loaded.)
from csi_driver.host import programs


def milliseconds(runner):
    started = time.perf_counter()
    runner("true")
    return (time.perf_counter() - started) * 1000


def main():
    pairs = [(milliseconds(programs.run), milliseconds(programs.run_hot)) for _ in range(30)]
    ordinary, hot = (statistics.median(each) for each in zip(*pairs, strict=True))
    print(f"sh {ordinary:.1f} ms, hot path {hot:.1f} ms, ratio {ordinary / hot:.1f}")


if __name__ == "__main__":
    main()
