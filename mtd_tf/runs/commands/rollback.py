"""`mtd-tf rollback`: republishes the version before."""

from collections.abc import Sequence
from pathlib import Path

from mtd_tf.core.errors import InputError
from mtd_tf.runs.commands.publish import last_base, publish_pool, settled
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import load_pool
from mtd_tf.runs.store.ownership import check_may_supersede
from mtd_tf.training.model_files import import_modules


def rollback(run: str | Path, *, force: bool = False, imports: Sequence[str] = ()) -> Path:
    """Publishes the pool that was live before, under a higher number, since TF Serving serves the highest.

    The run goes back to that pool too, with its k, threshold, flag and outputs. A second rollback goes back
    further, and never to a leaked version.

    Args:
        run: The run folder.
        force: Supersede a version that another run or program has published since.
        imports: Trusted modules that define custom layers.

    Returns:
        The new version's folder.

    Example:

    >>> versions = [mtd_tf.publish("saved_models/digits", overrides={"pool.k": k}) for k in (1, 2)]
    >>> mtd_tf.rollback("saved_models/digits").name
    '3'
    """
    import_modules(imports)
    folder = RunFolder.open(run)
    with folder.locked():
        manifest = settled(folder)
        if not manifest.versions:
            raise InputError(f"{run} has not been exported, so there is nothing to roll back.")
        live = manifest.versions[-1]
        same = [
            v
            for v in manifest.versions
            if (v.pool.members, v.overrides) == (live.pool.members, live.overrides)
        ]
        earlier = [v for v in manifest.versions if v not in same and v.state == "published"]
        if not earlier:
            raise InputError(
                f"{run} has no earlier pool to go back to. Leaked, withdrawn and pruned ones do not count."
            )
        config = folder.config(earlier[-1].overrides)
        base = last_base(folder, config, force=force)
        check_may_supersede(folder, base, force=force)
        model = load_pool(folder, config, earlier[-1].pool)
        withdrawn = {"state": "withdrawn"}
        versions = [v.model_copy(update=withdrawn) if v in same else v for v in manifest.versions]
        folder.commit(manifest, versions=versions)
        return publish_pool(folder, config, earlier[-1].pool, model, base, force=force)
