"""Run by ggplan as `python -m ggplan.backend.embedded FLAGS`."""

import argparse
import os
import sys
from dataclasses import replace
from importlib import metadata

from ggplan.backend.address import address_of
from ggplan.backend.installed import LLAMA_CPP_PYTHON
from ggplan.errors import GgplanError, MachineError
from ggplan.flags import FLAGS, read_flags

# The flags of the shared table that this backend obeys. ggplan refuses a plan that needs any other.
_SHARED_FLAGS = (
    "-m --lora --lora-scaled --rpc -dev -sm -ngl -ts -ot -cmoe -ncmoe -ncffn -c -np -kvu -no-kvu -b -ub -fa -ctk -ctv "
    "-nkvo --swa-full --no-op-offload --embeddings --reranking --pooling -lm --no-host --no-repack --host --port"
)
_OWN_OPTIONS = ("-t --threads", "-tb --threads-batch", "-a --alias", "--api-key-file")
_OWN_SWITCHES = ("--list-devices", "--no-alloc", "--version", "--help")


def main(args: list[str]) -> None:
    settings = read_flags(args)
    if settings.reranking:
        settings = replace(settings, embeddings=True, pooling="rank")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for names in _OWN_OPTIONS:
        parser.add_argument(*names.split(), type=int if "threads" in names else str)
    for name in _OWN_SWITCHES:
        parser.add_argument(name, action="store_true")
    own = parser.parse_args(settings.backend_args)
    if own.help:  # one flag on a line, as llama-server lists them
        print(*(f"{name} {FLAGS[name].metavar or ''}" for name in _SHARED_FLAGS.split()), sep="\n")
        print(*_OWN_OPTIONS, *_OWN_SWITCHES, sep="\n")
        return
    version = metadata.version("llama-cpp-python")
    if version != LLAMA_CPP_PYTHON:
        raise MachineError(f"llama-cpp-python is {version}, and ggplan needs the structs of {LLAMA_CPP_PYTHON}")
    if own.version:
        print(f"version: {version}")
        return

    if own.list_devices or own.no_alloc:
        from ggplan.backend.embedded import library

        ggml = library.Ggml(settings.rpc)
        print(*(ggml.device_lines() if own.list_devices else library.dry_run_lines(ggml, settings)), sep="\n")
        return

    from ggplan.backend.embedded.routes import ApiServer

    server = ApiServer(address_of(settings), own.alias or settings.model or "")
    server.start()  # /health says 503 during the load
    from ggplan.backend.embedded.model import ServedModel

    server.work(ServedModel(settings, own.threads, own.threads_batch))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (GgplanError, ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # freeing a half-loaded model can abort, which would hide the cause
