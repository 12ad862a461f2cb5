#!/bin/sh
# Build an environment for Petals in the folder $1, whose bin/python is then the interpreter for parity_swarm.Petals.
set -eu
"${PYTHON:-python3}" -m venv "$1"
# Petals pins a hivemind that has no wheel, so it is installed without its pins. It needs bitsandbytes even on a CPU.
"$1/bin/pip" install --no-compile torch==2.13.0 hivemind==1.1.12 numpy==1.26.4 bitsandbytes==0.41.1 \
    speedtest-cli==2.1.3 async-timeout cpufeature Dijkstar humanfriendly psutil regex requests safetensors \
    sentencepiece tqdm
"$1/bin/pip" install --no-deps petals==2.2.0.post1 transformers==4.34.1 tokenizers==0.14.1 huggingface_hub==0.17.3 \
    peft==0.5.0 accelerate==0.23.0 tensor_parallel==1.0.23
