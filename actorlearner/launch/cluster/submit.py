"""Checks what can be checked before a job goes to a cluster, whose nodes may have other CPUs and GPUs than this one."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from actorlearner.algorithms import registry
from actorlearner.config import imports, loading
from actorlearner.config.schema import Config
from actorlearner.envs.backends import maker_for
from actorlearner.errors import UsageError
from actorlearner.launch.cluster import slurm
from actorlearner.launch.request import Request, Result, complete
from actorlearner.launch.resolve import anchored
from actorlearner.runs import folder
from actorlearner.transport import keys, sockets


def send(request: Request, known: Mapping[str, object]) -> Result:
    """Hands a job to SLURM or Ray. `known` is the request's options, over those of the run that it resumes."""
    known = complete(known)
    config = registry.provisional(known)
    loading.refuse(registry.problems(config))
    own = registry.all_options(registry.find(config.algorithm.algo))
    request = replace(request, options=loading.parse_rest(request.options, own))
    # This finds the env without making one. A script that is only printed needs no secrets yet.
    maker_for(
        replace(config.env, env_kwargs={}, wrappers=()) if config.cluster.print_script else config.env
    ).is_vectorised()
    if not request.resume:
        _check_paths(config)
    if config.cluster.launcher == "ray":
        imports.require_extra("ray", "--launcher ray", "ray")
    if config.cluster.launcher == "slurm" and not config.cluster.print_script and not shutil.which("sbatch"):
        raise UsageError("--launcher slurm needs sbatch, which is not on the PATH. --print-script shows the job.")
    if request.resume:
        home = folder.home_of(request.resume)
    elif config.run.run_dir:
        home = Path(config.run.run_dir).expanduser()
        folder.goes_on(home, config.run.resume_if_exists)
    else:
        home = folder.new_path(imports.name_of(config.env.env), imports.name_of(known.get("algo", registry.AUTO)))
        if config.cluster.print_script:
            home.rmdir()
    home = Path(os.path.abspath(home))
    options = anchored(request.options) | {"run_dir": str(home), "learners": config.cluster.learners}
    request = replace(request, options=options, resume=request.resume and request.resume.absolute())
    if config.cluster.launcher == "slurm":
        return slurm.submit(request, config, home)
    from actorlearner.launch.cluster.ray_job import run_on_ray

    return run_on_ray(request, config, home)


def _check_paths(config: Config) -> None:
    cluster = config.cluster
    start = config.run.warm_start
    if cluster.key:
        keys.read(cluster.key, "learner")
    if cluster.bind:
        sockets.check_address(cluster.bind, binding=True)
        if re.match(r"tcp://(\*|0\.0\.0\.0|\[::\]):", cluster.bind):  # other hosts are known only on the node
            sockets.numeric(cluster.bind, bool(cluster.key) or cluster.insecure)
    if start and not config.run.resume_if_exists and not Path(start).expanduser().exists():
        raise UsageError(f"--warm-start: there is no run folder or checkpoint at {start}.")
