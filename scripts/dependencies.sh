# Sourced after environment.sh: installs what a build needs on Debian or Ubuntu.

install_packages() {
  local missing=()
  for package in "$@"; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

install_build_packages() {
  install_packages g++ cmake ninja-build pkg-config git python3-dev python3-venv libabsl-dev \
    libgrpc++-dev protobuf-compiler-grpc libprotobuf-dev protobuf-compiler libcli11-dev \
    nlohmann-json3-dev libspdlog-dev prometheus-cpp-dev liburing-dev "$@"
}

# From NVIDIA's own wheels, laid out as CMake expects a toolkit.
install_nvcc() {
  command -v nvcc >/dev/null && return
  echo "Installing nvcc in $tools/cuda"
  pip install -q --upgrade --target "$tools/nvidia" \
    'cuda-toolkit[nvcc,crt,nvvm,cudart,cccl,nvtx]==13.0.*'
  ln -sfn nvidia/nvidia/cu13 "$tools/cuda"
  ln -sfn lib "$tools/cuda/lib64"
  ln -sf libcudart.so.13 "$tools/cuda/lib/libcudart.so"
}
