"""Serve a model over HTTP."""

import argparse

from onepass.cli.options import add_model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)


run = None
