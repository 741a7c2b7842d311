"""Run one command and record its cost: `python -S launcher.py RESULT_FILE OPEN_FILES COMMAND...`.

A process's peak memory starts at that of its parent. This parent is a bare interpreter of under 10 MB.
"""

import os
import resource
import sys
import time

if __name__ == "__main__":
    result_file, open_files, *command = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_NOFILE, (int(open_files), int(open_files)))
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    seconds = time.perf_counter() - start
    with open(result_file, "w") as result:  # noqa: PTH123 (pathlib would add to the memory above)
        print(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, file=result)
    sys.exit(os.waitstatus_to_exitcode(status))
