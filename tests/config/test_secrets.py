"""Which values count as secrets, and how a variable stands in for one. Every secret here is made up."""

import pytest

from actorlearner import UsageError
from actorlearner.config import keywords, loading, secrets

MADE_UP = "madeUp-4f9c21e7"
SECRET_NAMES = (
    "token api_token HF_TOKEN accessToken password db_password PASSWD db_pass passphrase pwd secret client_secret "
    "api_key apiKey APIKEY X-Api-Key secret_key aws_secret_access_key private_key licence_key api_key_2 token_prod "
    "credentials auth Authorization cookie webhook_url api_keys"
)
ORDINARY_NAMES = (
    "max_tokens tokens tokenizer key_size n_keys key keys obs_key goal_key monkey author passenger compass "
    "forward_pass pass_mark token_file token_type password_length eos_token api_key_env auth_url secretary"
)


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_value_is_hidden_by_its_name(name):
    assert secrets.hidden({name: MADE_UP, "size": 3}) == {name: "<secret>", "size": 3}


@pytest.mark.parametrize("name", ORDINARY_NAMES.split())
def test_an_ordinary_name_is_no_secret(name):
    for value in ("ordinary", 64):
        assert secrets.hidden({name: value}) == {name: value}


def test_a_number_is_a_secret_only_as_a_password_or_if_it_is_long():
    plain = {"token": 3, "secret": 42, "use_auth": True, "api_key": None, "password": "", "token_cost": 0.5}
    plain |= {"auth": "none", "summary_token": "cls"}
    assert secrets.hidden(plain) == plain
    assert secrets.hidden({"password": 1234, "token": 8812345671}) == {"password": "<secret>", "token": "<secret>"}


@pytest.mark.parametrize(
    "text",
    [
        "postgres://me:{}@db.invalid:5432/plant",
        "redis://:{}@db.invalid",
        "mysql://me:{}@{{env:HOST}}/plant",
        "https://{}@git.invalid/repo",
        "https://sim.invalid/v1?units=si&token={}&n=2",
        "https://sim.invalid/v1?key={}",
        "https://sim.invalid/v1?X-Amz-Signature={}",
        "Server=db.invalid;Password={};Timeout=3",
        "host=db.invalid password='{}' port=1",
        "simulate --api-key {} --fast",
        "Bearer {}",
        '{{"user": "me", "token": "{}"}}',
    ],
)
def test_only_the_secret_part_of_a_text_is_hidden(text):
    assert secrets.hidden({"source": text.format(MADE_UP)}) == {"source": text.format("<secret>")}


def test_a_password_in_a_url_may_hold_any_sign():
    assert secrets.hidden("amqp://me:a/b@c#d@mq.invalid/q") == "amqp://me:<secret>@mq.invalid/q"


@pytest.mark.parametrize(
    "text",
    [
        "http://sim.invalid:8080/users/a@b",
        "ssh://git@git.invalid/repo",
        "https://sim.invalid/?max_tokens=100&key_size=8",
        "auth:make",
        "find the secret door",
        "postgres://me:{env:PW}@db.invalid",
        "https://{env:TOKEN}@git.invalid?token={env:TOKEN}",
    ],
)
def test_other_text_is_left_alone(text):
    assert secrets.hidden({"source": text}) == {"source": text}


def test_nested_secrets_are_found():
    given = {
        "servers": [{"host": "a", "password": MADE_UP}],
        "pair": ({"token": MADE_UP}, 2),
        "auth": ("me", MADE_UP),
        "mixed": {1: 2, "api_key": MADE_UP},
        "words": ["--token", MADE_UP, "--fast"],
    }
    assert keywords.unpack(secrets.hidden(keywords.pack(given))) == {
        "servers": [{"host": "a", "password": "<secret>"}],
        "pair": ({"token": "<secret>"}, 2),
        "auth": "<secret>",
        "mixed": {1: 2, "api_key": "<secret>"},
        "words": ["--token", "<secret>", "--fast"],
    }


def test_a_variable_is_saved_by_name_and_read_where_it_is_used(monkeypatch):
    flags = ["token={env:PLANT_TOKEN}", "url=db://me:{env:PLANT_TOKEN}@db.invalid"]
    given = loading.gather(None, {"env_kwargs": flags})["env_kwargs"]
    assert secrets.hidden(given) == given
    with pytest.raises(UsageError, match="--env-kwargs token names the environment variable PLANT_TOKEN"):
        keywords.usable(given, "env_kwargs")
    monkeypatch.setenv("PLANT_TOKEN", MADE_UP)
    shared = []
    used = keywords.usable(given | {"shared": shared}, "env_kwargs")
    assert used == {"token": MADE_UP, "url": f"db://me:{MADE_UP}@db.invalid", "shared": []}
    assert used["shared"] is shared
    assert MADE_UP not in str(UsageError(f"cannot reach {used['url']}"))
    assert secrets.comparable(given) == secrets.comparable({name: used[name] for name in given})


def test_a_variable_stays_out_of_errors_under_an_ordinary_name(monkeypatch):
    monkeypatch.setenv("PLANT_SITE", site := "madeUp-90d3a6b2")
    assert keywords.usable({"site": "{env:PLANT_SITE}"}, "env_kwargs") == {"site": site}
    assert str(UsageError(f"cannot reach {site}")) == "cannot reach {env:PLANT_SITE}"


@pytest.mark.parametrize("flags", [[f'db={{"password": "{MADE_UP}"'], [f"db://me:{MADE_UP}@db.invalid"]])
def test_a_mistyped_option_is_quoted_without_its_secret(flags):
    with pytest.raises(UsageError, match="<secret>") as caught:
        loading.gather(None, {"env_kwargs": flags})
    assert MADE_UP not in str(caught.value)


def test_truth_values_in_keywords_are_read_in_any_case():
    flags = ["a=FALSE", "b=tRUE", "c=False", "d=NONE", "e=none", "f=falsely"]
    expected = {"a": False, "b": True, "c": False, "d": None, "e": "none", "f": "falsely"}
    assert loading.gather(None, {"env_kwargs": flags})["env_kwargs"] == expected


def test_yes_and_no_are_booleans_only_for_a_boolean_parameter():
    class Base:
        def __init__(self, wind=True): ...

    class Plant(Base):
        def __init__(self, noise: bool | None = None, country="se", lights: "bool | str" = False, **rest): ...

    given = {"wind": "OFF", "noise": "yes", "country": "no", "lights": "off", "other": "on"}
    assert keywords.for_call(Plant, given) == given | {"wind": False, "noise": True}


def test_all_lacking_secrets_are_asked_for_at_once_in_a_form_that_is_taken(monkeypatch):
    saved = secrets.hidden({"token": "Zq9hunter2", "size": 3, "url": "ftp://me:Pw77xyz@host"})
    with pytest.raises(UsageError, match="--env-kwargs token=VALUE url=VALUE") as refused:
        secrets.require(saved, "env_kwargs")
    monkeypatch.setenv("ACTORLEARNER_ENV_KWARGS", str(refused.value).split("'")[1])
    assert loading.restore({"env_kwargs": saved})["env_kwargs"] == {"token": "VALUE", "size": 3, "url": "VALUE"}
