"""What Serve's HAProxy must do for Braid, and Serve has no working setting for.

An ingress applies them to each node's HAProxy manager, so they hold however Serve was started. This reaches into
Serve's private code. pyproject.toml pins Ray to one minor release, and tests/serving proves each of them.
"""

import asyncio
import ctypes
import logging
import signal
import sys
from functools import partial
from typing import Any

import ray
from ray import cloudpickle

log = logging.getLogger(__name__)

HEADERS_TIMEOUT_S = 10  # Serve would give a silent connection an hour, and HAProxy takes only 4,096 at once.
DRAIN_S = 3600  # HAProxy restarts whenever the ingresses change, and Serve would cut older streams after two minutes.
RECHECK_S = 5.0
PR_SET_PDEATHSIG = 1
FRONTEND = "frontend http_frontend\n"
# Serve would echo an id that the log replaces, and answers 500 to one that is not UTF-8.
DROP_UNSAFE_ID = "    http-request del-header x-request-id unless { req.fhdr(x-request-id) -m reg '^[!-~]{1,256}$' }\n"


async def configure_proxies() -> None:
    """Never raises: without these settings a server is weaker, but it still serves."""
    try:
        managers = await asyncio.to_thread(_find_proxies)
        async with asyncio.timeout(RECHECK_S):
            await asyncio.gather(*(manager.__ray_call__.remote(_configure) for manager in managers))
    except (TimeoutError, ValueError, ray.exceptions.RayActorError):  # A proxy that is starting, or has just ended.
        pass
    except Exception as error:
        log.warning("cannot configure HAProxy: %r", error)


async def keep_proxies_configured() -> None:
    """Nodes join, and Serve replaces managers."""
    while True:
        await asyncio.sleep(RECHECK_S)
        await configure_proxies()


def _find_proxies() -> list[Any]:
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # So that a manager does not import Braid.
    names = ray.util.list_named_actors()  # Those of Serve's namespace, which a replica shares.
    return [ray.get_actor(name) for name in names if name.startswith("SERVE_PROXY_ACTOR")]


def _configure(manager: Any) -> None:
    """Runs in a proxy's actor, beside its event loop."""
    if not hasattr(manager, "_haproxy") or hasattr(manager, "braid_reload"):  # The Python proxy, or one that is done.
        return
    from ray.serve._private import haproxy

    settings = manager._haproxy.cfg
    settings.timeout_http_request_s = HEADERS_TIMEOUT_S
    settings.hard_stop_after_s = max(settings.hard_stop_after_s, DRAIN_S)
    # Once HAProxy 2.8 has spliced a request's body, it does not see that client hang up until it next writes to it.
    template = vars(haproxy)["HAPROXY_CONFIG_TEMPLATE"].replace("option splice-request", "")
    vars(haproxy)["HAPROXY_CONFIG_TEMPLATE"] = template.replace(FRONTEND, FRONTEND + DROP_UNSAFE_ID)
    # An HAProxy that outlived its manager would keep the port from the next one.
    end_with_manager = partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, int(signal.SIGKILL))
    vars(asyncio)["create_subprocess_exec"] = partial(asyncio.create_subprocess_exec, preexec_fn=end_with_manager)
    manager.braid_reload = asyncio.run_coroutine_threadsafe(manager._reload_haproxy(), manager.event_loop)
