"""From the flags to a running server."""

import logging
from contextlib import ExitStack

import typer
import yaml

from braid.cli.output import refusing
from braid.cli.serve import checks, serve_config
from braid.cli.serve.flags import Options, parse_flags
from braid.cli.serve.launcher import run_server
from braid.config import Config
from braid.logs import log_to_stderr

log = logging.getLogger("braid")


def serve(arguments: list[str]) -> int:
    """Returns the exit status."""
    with refusing(), ExitStack() as held:
        options = parse_flags(arguments)
        if options.key_in_arguments:
            _hide_arguments(options)
        serve_file, configs = _read_settings(options, held)
        log_to_stderr("braid", next(iter(configs.values())).log_level)
        for note in options.notes:
            log.info("%s", note)
        if options.print_config:
            typer.echo(yaml.safe_dump(serve_file, sort_keys=False), nl=False)
            return 0
        http_address = serve_config.http_address_of(serve_file)
        if not options.address:  # On a cluster the port, the GPUs and the files are those of other machines.
            checks.check_port(http_address)
            for config in configs.values():
                checks.prepare_model(config)
            serve_config.expand_home(serve_file)
        if not http_address.is_loopback and not all(config.api_key_file for config in configs.values()):
            log.warning(
                "Anyone who can reach %s can use this server. Set --api-key or --api-key-file", http_address.host
            )
        return run_server(serve_file, options)


def _hide_arguments(options: Options) -> None:
    """When memory runs short, Ray logs the command lines of the machine's largest processes."""
    from setproctitle import setproctitle

    setproctitle(f"braid serve {options.settings['model']} --port {options.port}")


def _read_settings(options: Options, held: ExitStack) -> tuple[serve_config.ServeFile, dict[str, Config]]:
    """The config that `serve run` gets, and the settings of each application in it."""
    if options.config:
        from braid.cli.check.serve_file import read_serve_file  # It imports Ray.

        configs = read_serve_file(options.config)
        return serve_config.load(options.config), configs
    settings = dict(options.settings)
    if options.api_keys:
        settings["api_key_file"] = held.enter_context(serve_config.key_file(options.api_keys))
    config = Config.checked(**settings)
    return serve_config.build(config, options.host, options.port), {serve_config.APPLICATION: config}
