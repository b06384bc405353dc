name: covey

services:
  server:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    ports:
      - "8470:8470"
    environment:
      PGPASSWORD: ${COVEY_DATABASE_PASSWORD:?choose a password}
    volumes:
      - fleet:/var/lib/covey
    depends_on:
      database:
        condition: service_healthy

  database:
    image: postgres:18
    restart: unless-stopped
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
