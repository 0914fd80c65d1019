"""Kills the migration of a store that release 0.1.0 wrote."""

from datetime import timedelta

from ebbstore import Store
from tests.formats.conftest import Old
from tests.formats.test_migration import format_of, require_whole
from tests.support import START, Clock, drain


def kill_migration(killer, place, old_process, rng):
    """It leaves format 1 as it was, or the present one. Either way all of the store opens."""
    old, clock = Old(old_process, place.url, place.values), Clock(START + timedelta(days=8))

    def open_store(**options):
        return Store(place.url, values=place.values, clock=clock, scheduler=False, **options)

    def work(status):
        with status.operation():
            store = open_store(progress=status.progress)
            store.adopt(progress=status.progress)
        store.close()

    old.fill()
    if not (shared := rng.random() < 0.5):
        old.close()
    facts = killer.kill(work, place.url)
    if is_migrated := format_of(place.url) != 1:
        assert format_of(place.url) == 3
    else:
        assert "kills" in facts, "a migration that had returned was lost"
        if not shared:
            old.open()
        assert old.describe() == old.description, "a killed migration changed format 1"
        old.run("store.messages.append('chat', 'user', 'after the kill')")
        old.description = old.describe()
    with open_store() as store:
        store.adopt()
        require_whole(store, old)
        data = b"".join(file.read_bytes() for file in place.files())
        assert not (plain := old.secrets.found_in(data)), f"left in the clear: {plain}"
        clock.advance(days=1)  # by when what a killed upload left is given up
        drain(store)
        stats = store.stats()
        assert (stats.pending_bytes, stats.spooled_bytes) == (0, 0), stats
        assert not place.strays(), "an object was left behind"
    old.close()  # only now, as the last to close a file applies its WAL, and so hides what was left
    place.remove()
    return facts | {"survivor": shared and "kills" in facts, "took effect": is_migrated}
