import pytest

from rankcall.model.codes import Code
from rankcall.model.finding import Check, Finding, Report
from rankcall.model.secrets import is_secret, redact, redact_all, redact_arguments, secret_arguments


@pytest.mark.parametrize(
    "name",
    [
        "HF_TOKEN",
        "WANDB_API_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "PGPASSWORD",
        "--hub_token",
        "--api-key",
        "apikey",
        "HFTOKEN",
        "--hfToken",
        "clientSecret",
        "MYSQL_PWD",
        "wandb.key",
        "GITHUB_PAT",
    ],
)
def test_secret_names(name):
    assert is_secret(name)


@pytest.mark.parametrize(
    "name",
    [
        "TOKENIZERS_PARALLELISM",
        "--max_tokens",
        "--pad_token",
        "NCCL_SOCKET_IFNAME",
        "key",
        "--author",
        "PWD",
        "--input_key",
        "--eosToken",
        "HF_TOKEN_PATH",
        "SSH_AUTH_SOCK",
    ],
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
        "Authorization: Basic hunter22",
        "password: hunter22",
        "Command '['false', '--password', 'hunter22']' returned 1",
        r"RuntimeError('[\'--token\', \'hunter22\']')",
        "postgres://me:p@hunter22@db.invalid/runs",
        "postgres://me:p/hunter22@db.invalid/runs",
        'os.environ["WANDB_API_KEY"] = "hunter22"',
        "os.environ.setdefault('HF_TOKEN', 'hunter22')",
        'token: str | None = "hunter22"',
        'if main: token = b"hunter22"',
        "get(url, auth=('me', 'hunter22'))",
        "connect(key='0a9fhunter22c7')",
        "wandb login 0a9fhunter22c7",
        'wandb.login("0a9fhunter22c7")',
        'login(token="hunter22 and the line is cut',
        "curl -u me:hunter22 https://example.invalid",
        "https://hooks.slack.com/services/T0/B0/hunter22",
        "-----BEGIN PRIVATE KEY-----\\nMIIEvQIBADANhunter22\\n-----END",
    ],
)
def test_secret_in_text_is_hidden(text):
    assert "hunter22" not in redact(text)
    assert "<redacted>" in redact(text)


def test_ordinary_text_is_untouched():
    text = "token = tokens[0]; sorted(rows, key=len) https://example.invalid/a@b --pad_token x KeyError: 'token'"
    assert redact(text, {"HF_TOKEN": "1", "PATH": "tokens"}) == text


@pytest.mark.parametrize(
    "text",
    [
        "train.py --input_key text --label_key answer_text --metric_key eval/top1_accuracy --dataset_key ImageNet",
        "sorted(rows, key=operator.itemgetter(0)); max(found, key=self.position_of)",
        "KeyError: 'model.layers.0.self_attn'; Unexpected key: encoder.weight",
        "columns = ['token', 'label']; if token == 'stop': pass",
        "Invalid token: expected a string",
        "tcp://node0:29500/run@2 docker run -u 1000:1000 --notify always",
    ],
)
def test_ordinary_values_under_names_like_a_secrets_are_untouched(text):
    assert redact(text, secret_arguments(text.split())) == text


@pytest.mark.parametrize(
    ("arguments", "environ", "message"),
    [
        (["--token", "first-hunter22", "--token", "second"], {}, "refused first-hunter22"),
        (["--service_key", "9f8hunter22Kq"], {}, "refused 9f8hunter22Kq"),
        (["--password", "-hunter22"], {}, "refused -hunter22"),
        (["--hub", '{"token": "hunter22"}'], {}, "refused hunter22"),
        (["+db.password=hunter22"], {}, "refused hunter22"),
        (["--notify=https://chat.invalid/hunter22"], {}, "cannot post to https://chat.invalid/hunter22"),
        ([], {"DATABASE_URL": "postgres://me:hunter22%21@db.invalid"}, "wrong: hunter22!"),
        ([], {"DB_PASSWORD": "hunter22\\a b"}, r"KeyError: 'hunter22\\a b' at /hunter22%5Ca%20b"),
        ([], {"HF_TOKEN": "hunter22-and-a-long-tail"}, "the message is cut: hunter22-and-a-l..."),
    ],
)
def test_secret_of_an_argument_or_variable_is_hidden_in_any_message(arguments, environ, message):
    assert "hunter22" not in redact(message, environ | secret_arguments(arguments))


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
