"""The manual's Flask and Django apps, for gunicorn. Each makes its Store as it is imported."""

import re

from tests.support import ROOT

FLASK, DJANGO = re.findall(
    r"```py\n(.*?)```", (ROOT / "docs/how-to/use-django-or-flask.md").read_text(), re.DOTALL
)


def flask():
    exec(FLASK, names := {"__name__": __name__})
    return names["app"]


def django(protocol="wsgi"):
    from django.conf import settings
    from django.core.asgi import get_asgi_application
    from django.core.wsgi import get_wsgi_application

    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"], SECRET_KEY="test")
    app = get_wsgi_application() if protocol == "wsgi" else get_asgi_application()
    exec(DJANGO.replace("iter(", "aiter(") if protocol == "asgi" else DJANGO, globals())
    return app


def django_asgi():
    return django("asgi")
