"""A compile worker: KernelSpecs in on stdin, Binaries (or error texts) out on stdout."""

import os
import pickle
import signal
import sys

from tilewright._triton.compiler import build_binary, describe_error


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # closing stdin is what ends a worker
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the compiler prints, and that must not land among the replies
    while True:
        try:
            spec = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)  # unloading LLVM takes longer than anyone should wait
        try:
            reply = pickle.dumps(build_binary(spec))
        except Exception as error:
            reply = pickle.dumps(describe_error(error))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    serve()
