from realsys.name_resolve import open_store
from realsys.name_resolve.redis_store import MAX_CONNECTIONS
from support.control import until


def test_watches_share_their_connections(redis_server):
    names, gone = [f"many/{number}" for number in range(300)], []
    with open_store(redis_server.url) as store:
        for name in names:
            store.add(name, 1)
            store.watch_names(name, lambda name=name: gone.append(name))
        store.delete(names[7])
        assert until(lambda: gone) == [names[7]]
        assert redis_server.ask("info", "clients")["connected_clients"] <= MAX_CONNECTIONS + 1
        store.clear_subtree("many")
        until(lambda: len(gone) == len(names))
    assert sorted(gone) == sorted(names)
