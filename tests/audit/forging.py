"""What someone can do who has the store's files, its key and this code."""

from tests.harness import inside
from tests.harness.internals import chain, digest, keyring, log, pages
from tests.harness.tampering import forge


def _cipher(sql, token):
    return sql.keyring.cipher(sql, token, keyring.wrapped_keys(sql, [token])[token])


def events_of(store):
    """Each position's token and event, as a page holds it."""
    stored = inside.read(store, lambda sql: list(log.checked(sql)))
    return {
        row.position: (row.token, "{} {} {}\n".format(*row.event).encode() + row.event.content)
        for row in stored
    }


def put_page(store, token, page):
    """Seal these events under the conversation's key, in place of the pages that end among them."""

    def put(sql):
        pages.delete(sql, token, min(page), max(page))
        pages.insert(sql, pages.pack(_cipher(sql, token), token, page))

    forge(store, put)


def rewrite(store, events):
    """Replace the log, with every digest and link made anew."""

    def replace(sql):
        sql.run("DELETE FROM events")
        sql.run("DELETE FROM pages")
        links = []
        for position, (token, event) in events.items():
            cipher = _cipher(sql, token)
            pages.insert(sql, pages.pack(cipher, token, {position: event}))
            links.append((token, digest(cipher.salt, position, event), None))
        chain.End(None).extend(sql, links)

    forge(store, replace)
