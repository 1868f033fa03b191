"""Tags FSDP2's weights, which it moves to the mesh's device without the stand-in noticing."""

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from ddp_tutorial.instrumenting.patching import intercept
from strict_cuda.devices import set_gpu


def track_sharded_weights(gpus):
    @intercept(DeviceMesh, "__init__")
    def mesh(original, mesh, device_type, *args, **kwargs):
        original(mesh, device_type, *args, **kwargs)
        mesh.gpu = gpus.index_of(device_type)

    @intercept(FSDPParam, "_setattr_on_modules")
    def set_on_modules(original, sharded, weight):
        set_gpu(weight, getattr(sharded.mesh_info.mesh, "gpu", None))
        original(sharded, weight)
