"""An AWS profile is refused, never passed over. No real client is made, so none asks for a role."""

import pytest

from ebbstore import AsyncStore, InvalidInput
from tests.harness.faults import inject

KEYS = "[default]\naws_access_key_id = dummy\naws_secret_access_key = hunter2\n"


class ClientWanted(Exception):
    pass


@pytest.fixture
def start(fake_s3, monkeypatch, tmp_path):
    def want(*_):
        raise ClientWanted

    def start(variables, files):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        for name, text in files.items():
            (tmp_path / ".aws" / name).write_text(text)
        AsyncStore(tmp_path / "store.db", values=fake_s3.url)

    inject(monkeypatch, "s3 client", want)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".aws").mkdir()
    return start


@pytest.mark.parametrize(
    ("variables", "files", "cause"),
    [
        ({"AWS_PROFILE": "staging"}, {}, "unset AWS_PROFILE"),
        ({"AWS_DEFAULT_PROFILE": "staging"}, {}, "unset AWS_DEFAULT_PROFILE"),
        ({}, {"credentials": KEYS}, r"\.aws/credentials"),
        ({}, {"credentials": f"{KEYS}hunter2\n"}, r"\.aws/credentials"),
        ({}, {"config": "[default]\nsso_session = work\n"}, r"\.aws/config"),
        ({"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/other"}, {"other": KEYS}, r"\.aws/other"),
    ],
)
def test_a_profile_that_would_be_ignored_is_refused(start, variables, files, cause):
    with pytest.raises(InvalidInput, match=cause) as caught:
        start(variables, files)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("variables", "files"),
    [
        ({}, {}),
        ({}, {"config": "[default]\nregion = eu-west-1\n[profile other]\nrole_arn = x\n"}),
        ({"AWS_PROFILE": "staging", "AWS_ACCESS_KEY_ID": "dummy"}, {"credentials": KEYS}),
        ({"AWS_WEB_IDENTITY_TOKEN_FILE": "token", "AWS_ROLE_ARN": "x"}, {"credentials": KEYS}),
        ({"AWS_SHARED_CREDENTIALS_FILE": "/dev/null"}, {"credentials": KEYS}),
    ],
)
def test_credentials_that_no_profile_would_override_are_left_to_the_client(start, variables, files):
    with pytest.raises(ClientWanted):
        start(variables, files)
