"""The real server on a published shape with random weights and no caches, for `benchmarks.serving --shape`."""

from benchmarks import shapes
from onepass.server.process import serve
from onepass.server.settings import Settings

if __name__ == "__main__":
    parser = shapes.make_parser(__doc__)
    parser.add_argument("--port", type=int, default=Settings.port)
    arguments = parser.parse_args()
    serve(lambda: shapes.build(arguments.shapes[0], arguments), Settings(port=arguments.port))
