"""A program that ends a process which hangs with the interpreter's lock held, so that none of its threads can.

It is given the process, a number of seconds and the key that set them, and its input is a heartbeat. It counts its own
waits, and not the clock, so that a job which was suspended as a whole is no hang. It cannot import the runner.
"""

import os
import select
import signal
import sys
import time


def watch(pid: int, seconds: float, key: str) -> None:
    silent = 0
    while silent < seconds:
        has_beaten = select.select([0], [], [], 1)[0]
        if os.getppid() != pid or (has_beaten and not os.read(0, 4096)):
            return
        silent = 0 if has_beaten else silent + 1
    os.write(2, f"No thread has run for {silent} s ({key}). The stacks are in run.log.\n".encode())
    os.kill(pid, signal.SIGURG)
    time.sleep(1)
    os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    watch(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
