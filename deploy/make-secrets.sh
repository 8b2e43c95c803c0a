#!/usr/bin/env bash
# Writes a random Ray token and passwords for compose.yaml to .env beside it, or to the file named.
set -euo pipefail

file=${1:-$(dirname "$0")/.env}
if [[ -e $file ]]; then
  echo "$file is kept: PostgreSQL takes its passwords only at its first start." >&2
  exit 0
fi
umask 077
for name in RAY_AUTH_TOKEN POSTGRES_PASSWORD FARM_PASSWORD FARM_READER_PASSWORD MLFLOW_PASSWORD; do
  echo "$name=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')"
done >"$file"
