"""The `llmtrain` executable. It imports little, because it may restart the process."""

import gc
import io
import os
import sys


def main() -> None:
    # XLA:CPU maps its temporaries anew each step, and faulting them in as small pages takes a fifth of the step.
    # glibc reads the request for huge pages only when a process starts.
    if sys.platform == "linux" and sys.argv[1:2] in (["train"], ["eval"]) and "GLIBC_TUNABLES" not in os.environ:
        os.execve(
            sys.executable,
            [sys.executable, *sys.orig_argv[1:]],
            {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
        )

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII locale has no block characters

    gc.set_threshold(50_000)  # by default, a quarter of importing and tracing is spent looking for garbage

    from llmtrain.cli.app import app

    app()


if __name__ == "__main__":
    main()
