# NOT BUILT: this file has not been through `docker build`. docs/server.md shows how to build and run it.
FROM python:3.12-slim

# Triton compiles a small C launcher for its kernels when the model loads.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# PyTorch's wheels bring CUDA's libraries. They are most of the image, so they get a layer that code changes keep.
RUN pip install --no-cache-dir torch==2.13.0
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir /source

RUN useradd --create-home --uid 1000 onepass && install -d -o onepass /cache
USER onepass
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
VOLUME /cache

EXPOSE 8899
HEALTHCHECK --start-period=15m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8899/health', timeout=5)"]
# On this address the server starts only with ONEPASS_API_KEY or --allow-unauthenticated.
ENTRYPOINT ["onepass", "serve", "--host", "0.0.0.0"]
CMD ["vllm-sr/d3-edge"]
