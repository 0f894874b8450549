import stat
from pathlib import Path

import pytest

from rvp import Client
from rvp.core.errors import InvalidInputError
from rvp.sdk import settings
from rvp.sdk.errors import AuthenticationError
from rvp.sdk.settings import Settings, resolve
from tests.sdk.scripted import BALANCE, Scripted, reply, serving


def test_arguments_win_over_the_environment_and_that_over_the_saved_login(monkeypatch: pytest.MonkeyPatch):
    settings.save(Settings("https://a.test", "saved", "/saved.pem"))
    assert resolve(None, None, None) == Settings("https://a.test", "saved", "/saved.pem")
    monkeypatch.setenv("RVP_TOKEN", "variable\r\n")
    monkeypatch.setenv("RVP_CA_FILE", "/variable.pem")
    assert resolve(None, None, None) == Settings("https://a.test", "variable", "/variable.pem")
    monkeypatch.setenv("RVP_URL", "https://b.test")
    assert resolve(None, None, None).url == "https://b.test"
    assert resolve("c.test", "given", Path("/given.pem")) == Settings("https://c.test", "given", "/given.pem")


@pytest.mark.parametrize("url", ["https://b.test", "https://a.test:8443", "https://a.test/other"])
def test_a_saved_token_is_not_used_for_another_url(url: str):
    settings.save(Settings("https://a.test", "saved", "/saved.pem"))
    assert resolve(url, None, None) == Settings(url)


def test_without_a_token_nothing_is_sent(scripted: Scripted, monkeypatch: pytest.MonkeyPatch):
    monkeypatch.delenv("RVP_TOKEN")
    settings.save(Settings("https://a.test", "saved"))
    with pytest.raises(AuthenticationError, match="rvp login"):
        Client().balance()
    assert scripted.seen == []


@pytest.mark.parametrize("url", ["a.test", "HTTPS://A.TEST:443/", " https://a.test/api/v1/\n"])
def test_spellings_of_one_url_share_its_login(url: str):
    settings.save(Settings("https://a.test", "saved"))
    assert resolve(url, None, None) == Settings("https://a.test", "saved")


@pytest.mark.parametrize("url", ["http://127.0.0.1:1", "http://localhost:1", "http://[::1]:1"])
def test_plain_http_is_allowed_to_loopback(url: str):
    assert resolve(url, None, None).url == url


@pytest.mark.parametrize("url", ["http://a.test", "http://localhost.a.test", "http://127.0.0.1.a.test"])
def test_plain_http_is_refused_elsewhere(url: str):
    with pytest.raises(InvalidInputError, match="Plain http"):
        resolve(url, None, None)


@pytest.mark.parametrize(
    "url",
    [
        *("https://", "ftp://a.test", "https://a b", "https://a..test", "https://[::1", "https://\udcff"),
        *("https://a.test:99999", "https://a.test:x", "https://me:hunter2@a.test", "https://a.test/?x=1"),
        "https://xn--a.test",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url: str):
    with pytest.raises(InvalidInputError, match="must look like") as caught:
        resolve(url, None, None)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("token", ["two words", "line\nbreak", "токен", "x" * 1025])
def test_a_token_that_cannot_be_a_header_is_refused(token: str):
    with pytest.raises(InvalidInputError, match="copy it again"):
        resolve("https://a.test", token, None)


def test_the_saved_login_is_private_even_if_the_old_file_was_not():
    settings.save(Settings("https://a.test", "old"))
    settings.saved_path().chmod(0o644)
    settings.save(Settings("https://a.test", "new"))
    assert stat.S_IMODE(settings.saved_path().stat().st_mode) == 0o600
    assert list(settings.saved_path().parent.iterdir()) == [settings.saved_path()]


@pytest.mark.parametrize("content", ["", "[", '{"version": 2, "url": "https://a.test"}'])
def test_an_unreadable_login_is_named_and_does_not_block_the_next(content: str):
    settings.save(Settings("https://a.test"))
    settings.saved_path().write_text(content)
    with pytest.raises(InvalidInputError, match=r"login\.json.*rvp login"):
        resolve(None, None, None)
    assert resolve("https://a.test", "", None) == Settings("https://a.test")


def test_a_bad_ca_file_is_named(tmp_path: Path):
    with pytest.raises(InvalidInputError, match=r"Cannot read the CA file .*ca\.pem"):
        Client("https://127.0.0.1:1", "t", tmp_path / "ca.pem")
    (tmp_path / "ca.pem").write_text("not a certificate")
    with pytest.raises(InvalidInputError, match="holds no certificate"):
        Client("https://127.0.0.1:1", "t", tmp_path / "ca.pem")


def test_a_call_to_loopback_does_not_go_through_the_proxy(
    scripted: Scripted, monkeypatch: pytest.MonkeyPatch
):
    with serving() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        scripted.will(reply(BALANCE))
        Client().balance()
        assert (len(scripted.seen), proxy.seen) == (1, [])
