# Build from the repository's root: docker build -f deploy/Dockerfile -t covey .
FROM python:3.11-slim
RUN --mount=type=bind,target=/source,rw \
    pip install --no-cache-dir --constraint /source/constraints.txt "/source[postgres,s3]"
RUN useradd --system --create-home --home-dir /var/lib/covey covey
USER covey
WORKDIR /var/lib/covey
VOLUME /var/lib/covey
ENV COVEY_FLEET=/var/lib/covey/fleet
EXPOSE 8470
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8471/healthz')"]
ENTRYPOINT ["covey"]
CMD ["serve"]
