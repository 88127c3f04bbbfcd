#!/bin/sh
printf 'Content-Type: text/plain\r\n\r\nvisit '
psql --host db --port 5432 --username postgres --quiet --tuples-only --no-align \
    -c 'create sequence if not exists visits' -c "select nextval('visits')"
