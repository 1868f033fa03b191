#!/usr/bin/env bash
# Starts a one-node Kubernetes, then runs the arguments.
set -euo pipefail
state=$WORK/kubernetes
mkdir -p "$state"/{lib,log,etc,etc-work,cni,volume}
# shellcheck source=tests/cluster/common.sh
source "$(dirname "$0")/common.sh"
address=10.88.0.1

# --- Keep every change away from the host ---
hostname node
mount --bind "$state/lib" /var/lib
mount --bind "$state/log" /var/log
mount -t overlay overlay -o "lowerdir=/etc,upperdir=$state/etc,workdir=$state/etc-work" /etc
printf '127.0.0.1 localhost\n%s node\n' "$address" >/etc/hosts

if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
    umount -R /sys/fs/cgroup
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir /sys/fs/cgroup/daemons  # Version 2 allows processes only in leaves.
    echo 1 >/sys/fs/cgroup/daemons/cgroup.procs
else
    umount -R /sys/fs/cgroup
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while IFS=: read -r _ controllers _; do
        [[ -n $controllers ]] || continue
        mkdir "/sys/fs/cgroup/${controllers#name=}"
        mount -t cgroup -o "${controllers/name=/none,name=}" cgroup "/sys/fs/cgroup/${controllers#name=}"
    done </proc/self/cgroup
fi

# The kubelet requires these sysctl values. Mount plain files over them, to leave the host alone.
for folder in vm kernel fs; do mount --bind -o ro "/proc/sys/$folder" "/proc/sys/$folder"; done
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    echo "${setting#*=}" >"$state/${setting//\//-}"
    mount --bind "$state/${setting//\//-}" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

ip link add cni0 type bridge
ip link set cni0 address 02:00:0a:58:00:01 up  # Otherwise it changes as pods come and go.
ip address add "$address/24" dev cni0

# --- The container runtime ---
export DDP_TUTORIAL_IMAGE=localhost/pytorch:test
"$(dirname "$0")/base_image.sh" "$DDP_TUTORIAL_IMAGE" >"$state/mounts"
buildah push --quiet "$DDP_TUTORIAL_IMAGE" "docker-archive:$state/image.tar:$DDP_TUTORIAL_IMAGE"
# The pause container does not get the mounts, so its image needs its own copy of `sleep`.
pause=$(buildah from scratch)
for file in /usr/bin/sleep $(ldd /usr/bin/sleep | grep -o '/[^ ]*'); do
    buildah copy --quiet "$pause" "$(realpath "$file")" "$file" >/dev/null
done
buildah config --entrypoint '["/usr/bin/sleep", "infinity"]' "$pause" 2>/dev/null
buildah commit --quiet --rm "$pause" "docker-archive:$state/pause.tar:localhost/pause:test" >/dev/null

cat >"$state/cni/10-bridge.conflist" <<EOF
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0",
  "ipam": {"type": "host-local", "subnet": "10.88.0.0/24", "gateway": "$address"}}]}
EOF
cat >"$state/containerd.toml" <<EOF
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "$state/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
restrict_oom_score_adj = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$state/cni"}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "$state/runtime.json"
EOF
# Every container gets the image's mounts, so the manifests under test need no change.
ctr oci spec | python -c '
import json, sys
spec, folders = json.load(sys.stdin), open(sys.argv[1]).read().splitlines()
spec["process"].pop("rlimits", None)
spec["mounts"] += [dict(source=f, destination=f, type="bind", options=["rbind", "ro"]) for f in folders]
json.dump(spec, sys.stdout)' "$state/mounts" >"$state/runtime.json"
start containerd containerd --config "$state/containerd.toml"

# --- The control plane ---
token=$(python -c 'import secrets; print(secrets.token_hex())')
echo "$token,admin,admin,system:masters" >"$state/tokens.csv"
openssl genrsa -out "$state/accounts.key" 2048 2>/dev/null
start etcd etcd --data-dir /run/etcd
start apiserver kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir="$state/certificates" \
    --bind-address="$address" --advertise-address="$address" --service-cluster-ip-range=10.89.0.0/24 \
    --token-auth-file="$state/tokens.csv" --kubelet-preferred-address-types=InternalIP \
    --service-account-issuer=https://kubernetes.default.svc \
    --service-account-key-file="$state/accounts.key" --service-account-signing-key-file="$state/accounts.key"
export KUBECONFIG=$state/kubeconfig KUBECACHEDIR=$state/cache
cat >"$KUBECONFIG" <<EOF
apiVersion: v1
kind: Config
clusters: [{name: lab, cluster: {server: "https://$address:6443", insecure-skip-tls-verify: true}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: lab, context: {cluster: lab, user: admin}}]
current-context: lab
EOF
await "the API server" kubectl get --raw /readyz
start controllers kube-controller-manager --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 \
    --service-account-private-key-file="$state/accounts.key" --root-ca-file="$state/certificates/apiserver.crt"
start scheduler kube-scheduler --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0

cat >"$state/Corefile" <<EOF
. {
    bind $address
    kubernetes cluster.local in-addr.arpa ip6.arpa {
        kubeconfig $KUBECONFIG
    }
}
EOF
start coredns coredns -conf "$state/Corefile"

# --- The node ---
await containerd ctr version
for image in image pause; do ctr -n k8s.io images import "$state/$image.tar" >/dev/null; done
cat >"$state/kubelet.yaml" <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
makeIPTablesUtilChains: false
resolvConf: ""
clusterDNS: [$address]
clusterDomain: cluster.local
volumePluginDir: $state/volume-plugins
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
EOF
start kubelet kubelet --config="$state/kubelet.yaml" --kubeconfig="$KUBECONFIG" --node-ip="$address"
await "a ready node" kubectl wait --for=condition=Ready node/node --timeout=1s
await "the default account" kubectl get serviceaccount default

export DDP_TUTORIAL_VOLUME=results VOLUME_FOLDER=$state/volume
kubectl apply -f - >/dev/null <<EOF
{"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "results"}, "spec":
  {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteMany"], "hostPath": {"path": "$VOLUME_FOLDER"}}}
{"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "results"}, "spec":
  {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}, "volumeName": "results"}}
EOF

"$@"
