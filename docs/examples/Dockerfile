# In a checkout: docker build --file docs/examples/Dockerfile --tag radixlib:local .
FROM python:3.12 AS build
WORKDIR /source
COPY pyproject.toml setup.py README.md ./
COPY radixlib radixlib
RUN python -m venv /opt/radixlib && /opt/radixlib/bin/pip install --no-cache-dir ".[serve,redis]"

FROM python:3.12-slim
COPY --from=build /opt/radixlib /opt/radixlib
ENV PATH=/opt/radixlib/bin:$PATH
USER 65534
EXPOSE 30000
ENTRYPOINT ["radixlib", "serve", "--host", "0.0.0.0"]
