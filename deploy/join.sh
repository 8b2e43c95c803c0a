#!/usr/bin/env bash
# Makes this machine a worker until the script is stopped:  deploy/join.sh HEAD:6379 [OPTION OF RAY START]...
#
# It needs the cluster's token, a C++ compiler and the head's version of Python (PYTHON, default python3.12).
# Unless the virtual environment FARM_VENV has farm, it installs this checkout there.
set -euo pipefail

refuse() {
  echo "join.sh: $1" >&2
  exit 2
}

[[ ${1:-} =~ ^[^-/][^/]*:[0-9]+$ ]] || refuse "give the head's address first, as HOST:6379"
head=$1
shift

token_file=${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}
[[ -n ${RAY_AUTH_TOKEN:-} || -s $token_file ]] || refuse "no token: copy the head's to $token_file, or set RAY_AUTH_TOKEN"
command -v g++ >/dev/null || refuse "no g++: Triton, Inductor and TVM need a C and C++ compiler"

venv=${FARM_VENV:-$HOME/.local/share/farm-venv}
if [[ ! -x $venv/bin/farm ]]; then
  checkout=$(cd "$(dirname "$0")/.." && pwd)
  python=${PYTHON:-python3.12}
  command -v "$python" >/dev/null || refuse "no $python: set PYTHON to an interpreter of the head's version"
  "$python" -m venv "$venv"
  "$venv/bin/pip" install -c "$checkout/deploy/constraints.txt" "${checkout}[postgres,models]"
  # TVM needs more of CUDA's headers than PyTorch brings. They come second, so that they get the version that it chose.
  "$venv/bin/pip" install "cuda-toolkit[cudart,nvrtc,cccl,crt]"
fi

# Ray cannot see instruction sets, and a campaign that waits for one asks for it as a resource.
resources=$("$venv/bin/python" -c '
import json
from farm.hardware.cpu import cpu_class
print(json.dumps({cpu_class().features[0]: 1}))')

export PATH=$venv/bin:$PATH RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_worker_niceness=0 # or timings would run at a low priority
exec ray start --block --address="$head" --resources="$resources" "$@"
