#!/bin/sh
# Makes the bucket at the URL $1 unless it exists, and waits until it takes writes.
set -eu

s3() {
  curl --fail --silent --show-error --output /dev/null --max-time 30 \
    --aws-sigv4 aws:amz:us-east-1:s3 --user "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" \
    --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "$@"
}

for _ in $(seq 90); do
  if { s3 --head "$1" || s3 --request PUT "$1"; } && s3 --request PUT --data ready "$1/ready"; then
    s3 --request DELETE "$1/ready"
    exit
  fi
  sleep 2
done
exit 1
