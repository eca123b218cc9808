"""The Ray Serve application: `import_path: braid.deployments:build_app`."""

from braid.deployments.app import build_app
from braid.deployments.scaling import replicas_for_demand

__all__ = ["build_app", "replicas_for_demand"]
