import pytest

from rankcall.model.codes import Code
from rankcall.model.finding import Check, Finding, Report
from rankcall.model.secrets import is_secret, redact, redact_all, redact_arguments


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "--hub_token", "--api-key", "apikey"]
)
def test_secret_names(name):
    assert is_secret(name)


@pytest.mark.parametrize(
    "name", ["TOKENIZERS_PARALLELISM", "--max_tokens", "--pad_token", "NCCL_SOCKET_IFNAME", "key", "--author", "PWD"]
)
def test_ordinary_names(name):
    assert not is_secret(name)


@pytest.mark.parametrize(
    "text",
    [
        "export HF_TOKEN=hunter22 && train",
        "train.py --hub_token hunter22 --lr 1",
        "https://me:hunter22@example.invalid/set",
        "https://example.invalid/set?sig=hunter22&part=1",
        "login(token='hunter22')",
        'api_key = "hunter22"',
        '{"password": "a hunter22"}',
        "Authorization: Bearer hunter22",
    ],
)
def test_secret_in_text_is_hidden(text):
    assert "hunter22" not in redact(text)
    assert "<redacted>" in redact(text)


def test_ordinary_text_is_untouched():
    text = "token = tokens[0]; sorted(rows, key=len) https://example.invalid/a@b --pad_token x KeyError: 'token'"
    assert redact(text, {"HF_TOKEN": "1", "PATH": "tokens"}) == text


def test_secret_argument_is_hidden_wherever_it_recurs():
    arguments = ["--password", "two words", "--note", "use two words", "db.password=abc"]
    assert redact_arguments(arguments) == [
        "--password",
        "<redacted>",
        "--note",
        "use <redacted>",
        "db.password=<redacted>",
    ]


@pytest.mark.parametrize("secret", ["config", "proven", "running", "passed"])
def test_secret_that_is_also_a_word_of_ours_is_hidden_only_in_free_text(secret):
    finding = Finding(code=Code.CONFIG_INVALID, summary="s", evidence=(f"a {secret}",), fix="f")
    report = redact_all(Report(findings=[finding], checks=[Check("disk", "a", "passed")]), {"DB_PASSWORD": secret})
    assert (report.outcome, report.checks[0].result) == ("running", "passed")
    assert (report.findings[0].code, report.findings[0].evidence) == (Code.CONFIG_INVALID, ["a <redacted>"])
