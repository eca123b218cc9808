"""The Ray Serve application: `import_path: braid.deployments:build_app`."""

from braid.deployments.app import build_app

__all__ = ["build_app"]
