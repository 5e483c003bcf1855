#!/usr/bin/env bash
# Installs the last commit as a user would, from a wheel and from git, and asks each copy a question.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
checkout=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
server=
trap '[[ -z $server ]] || kill "$server"; rm -rf "$work"' EXIT
cd "$work"

ask() {
  : >log # before the server starts, or the last one's address could be read
  venv/bin/preheat serve HuggingFaceTB/SmolLM2-135M-Instruct --device cpu --port 0 --data-dir data >log 2>&1 &
  server=$!
  until url=$(grep -o 'http://[^ ]*/v1/chat/completions' log); do
    kill -0 "$server" || { server=; cat log; exit 1; }
    sleep 0.5
  done
  curl -sS "$url" -d '{"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0,
    "cache_control": {"type": "ephemeral"}}' |
    grep -o '"content":"[^"]*Paris[^"]*".*"status":"pinned"' >/dev/null
  curl -fsS "${url%/v1/*}/console/main.js" >/dev/null
  echo "$1: answered, recorded a pin, and has its console"
  kill "$server"
  wait "$server"
  server=
}

# Only the declared dependencies are installed, so a missing one shows.
"$python" -m venv venv
git clone --quiet "$checkout" source
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./source
venv/bin/pip install --quiet --constraint source/constraints.txt wheels/preheat-*.whl
rm -rf source
ask wheel

venv/bin/pip uninstall --quiet --yes preheat
venv/bin/pip install --quiet "git+file://$checkout"
ask git
