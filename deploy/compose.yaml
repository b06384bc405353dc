name: covey

services:
  server:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    # The console and the metrics listen on loopback, which this makes the host's own.
    network_mode: host
    extra_hosts:
      - database:127.0.0.1
    environment:
      PGPORT: 8473
      PGPASSWORD: ${COVEY_DATABASE_PASSWORD:?choose a password}
    volumes:
      - fleet:/var/lib/covey
      - ${COVEY_MIRROR_DISK:?name a folder on another disk}:/mnt/mirror
    depends_on:
      database:
        condition: service_healthy

  database:
    image: postgres:18
    restart: unless-stopped
    ports:
      - "127.0.0.1:8473:5432"
    environment:
      POSTGRES_USER: covey
      POSTGRES_PASSWORD: ${COVEY_DATABASE_PASSWORD:?choose a password}
    volumes:
      - database:/var/lib/postgresql
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=covey]
      interval: 5s

volumes:
  fleet:
  database:
