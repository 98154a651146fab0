# Sourced by the other scripts: moves to the checkout, and puts its tools on the PATH.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
tools=$PWD/.tools
python_env=$tools/python
export PATH=$python_env/bin:$tools/cuda/bin:$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

has_gpu() { nvidia-smi -L 2>/dev/null | grep -q GPU; }

# A development build has one architecture: this host's, else Hopper.
if [[ -z ${CUDAARCHS:-} ]]; then
  if has_gpu; then export CUDAARCHS=native; else export CUDAARCHS=90; fi
fi
