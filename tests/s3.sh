#!/bin/bash
# Runs a command beside a private S3 server: bash tests/s3.sh WEED COMMAND...
# WEED is SeaweedFS's program. The command finds the bucket `runs`, and made-up keys in its environment.
#
# Both have a network namespace with nothing but loopback, so no client can reach a cloud or its metadata address, and
# a process namespace, so the kernel ends the server when this script ends in any way.
set -euo pipefail
export PATH="$PATH:/usr/sbin:/sbin"

if [ "${1-}" = --inside ]; then
    home=$2 weed=$3
    shift 3
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo # With 127.0.0.1 alone, getaddrinfo resolves no name.
    unset "${!AWS_@}" "${!AZURE_@}" "${!GOOGLE_@}" {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
    export AWS_ACCESS_KEY_ID=made-up AWS_SECRET_ACCESS_KEY=made-up-secret AWS_REGION=us-east-1
    export AWS_ENDPOINT=http://127.0.0.1:8333 AWS_ALLOW_HTTP=true
    "$weed" server -dir="$home" -ip=127.0.0.1 -s3 -master.telemetry=false -master.volumeSizeLimitMB=1024 \
        -volume.max=20 >"$home/log" 2>&1 &
    export S3_SERVER_PID=$!
    for _ in $(seq 100); do
        if (: </dev/tcp/127.0.0.1/8333) 2>/dev/null; then
            echo 's3.bucket.create -name runs' | "$weed" shell -master=127.0.0.1:9333 >>"$home/log" 2>&1
            "$@"
            exit
        fi
        sleep 0.3
    done
    tail -n 20 "$home/log" >&2
    echo "tests/s3.sh: the server did not come up" >&2
    exit 2
fi

home=$(mktemp -d)
as_root=$([ "$(id -u)" = 0 ] || echo --map-root-user)
setpriv --pdeathsig KILL unshare $as_root --net --pid --mount-proc --kill-child bash "$0" --inside "$home" "$@" <&0 &
namespace=$!
trap 'kill -KILL $namespace 2>/dev/null || true; wait 2>/dev/null; rm -rf "$home"' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP
wait $namespace
