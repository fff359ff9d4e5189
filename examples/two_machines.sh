#!/usr/bin/env bash
# usage: two_machines.sh PROGRAM.py [ARGUMENT...]
#
# Runs a program under torchrun on two "machines" of two ranks each. They are network namespaces of
# their own, joined only by a veth pair called "wire" that is limited to 1 Gbit/s each way.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [[ ${1:?which program?} != --inside ]]; then
	exec unshare --user --map-root-user --net "$0" --inside "$@"
fi
shift

# The second namespace lasts as long as this process, which ends when its input does.
coproc holder { exec unshare --net sh -c 'echo $$; read -r _'; }
read -r far <&"${holder[0]}"
ip link add wire type veth peer name wire netns "$far"

# machine NUMBER PID PROGRAM...
machine() {
	local enter=(nsenter --target "$2" --net)

	"${enter[@]}" ip link set lo up
	"${enter[@]}" ip address add "192.0.2.$(($1 + 1))/24" dev wire
	"${enter[@]}" ip link set wire up
	"${enter[@]}" tc qdisc add dev wire root tbf rate 1gbit burst 72kb latency 100ms
	# The namespaces have no name server, which PyTorch would warn of at every connection.
	GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1 TORCH_CPP_LOG_LEVEL=ERROR \
		exec "${enter[@]}" "${PYTHON:-python3}" -m torch.distributed.run --nnodes 2 \
		--node-rank "$1" --nproc-per-node 2 --master-addr 192.0.2.1 "${@:3}"
}

machine 0 $$ "$@" &
first=$!
machine 1 "$far" "$@" &
second=$!
trap 'kill "$first" "$second" 2>/dev/null || true' EXIT
wait -n "$first" "$second"
wait "$first" && wait "$second"
