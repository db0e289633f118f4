"""The real server on a published shape with random weights and no caches, for `benchmarks.serving --shape`."""

import argparse

from benchmarks import shapes
from onepass.server.process import serve
from onepass.server.settings import Settings

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    shapes.add_arguments(parser)
    parser.add_argument("--port", type=int, default=Settings.port)
    arguments = parser.parse_args()
    serve(lambda: shapes.build(arguments.shapes[0], arguments), Settings(port=arguments.port))
