"""Private keys and credentials stay out of the ConfigMap. Every value here is made up."""

import sys
from pathlib import Path

import pytest

from ddp_tutorial.cluster.credentials import credential_in
from ddp_tutorial.cluster.rehearsal import objects_in
from support import SCRIPTS
from support.jobs import write_files

PEM = "-----BEGIN RSA " + "PRIVATE KEY-----\nMADEUP\n"
HF_TOKEN = "hf_" + "MADEUP".ljust(34, "x")
BY_NAME = [
    *("id_ed25519", "server.key", "client.p12", "prod.env", "credentials.json", "kubeconfig"),
    *("hf_token.txt", "client_secret.json", "Secrets.YAML", "secrets/database"),
]
BY_CONTENT = {
    "deploy.pem": PEM,
    "windows.txt": PEM.encode("utf-16"),
    "project-1234.json": '{"type": "service_account", "private_key": "MADEUP"}',
    "notes.md": f"Log in with {HF_TOKEN}",
    "aws.ini": "[default]\naws_secret_access_key = MADEUP",
    "train.yaml": "lr: 0.1\nwandb:\n  api_key: MADEUP",
    "setup.sh": "export DB_PASSWORD=MADEUP",
    "requirements.txt": "--index-url https://me:MADEUP@example.org/simple",
    "cluster": "users:\n- user:\n    client-key-data: MADEUP",
}
HARMLESS = {
    "secrets.py": "import os\ntoken = os.environ['HF_TOKEN']\napi_key = 'WANDB_API_KEY'\n",
    "tokenizer_config.json": '{"eos_token": "</s>", "unk_token": "unknown", "token": null}',
    "vocab.json": '{"password": 20876, "secret": 3200, "token": 11241}',
    "tokens.txt": "The password: swordfish",
    "ca.pem": "-----BEGIN CERTIFICATE-----\nMIIB\n",
    "job.yaml": "secret_env: {HF_TOKEN: 'tokens:hub'}\npassword: ${PASSWORD}\n",
}


@pytest.fixture(autouse=True)
def script(own_folder):
    Path("train.py").write_text("print()\n")


def send(cli, *words):
    return cli("job", "k8s-job", "--no-volume", *words)


def test_a_folders_credentials_are_left_out_and_each_is_reported(cli):
    credentials = dict.fromkeys(BY_NAME, "MADEUP") | BY_CONTENT
    write_files("project", credentials | HARMLESS)
    code, text, errors = send(cli, "--file", "project", "train.py")
    (config_map,) = objects_in(text, "ConfigMap")
    assert code == 0 and "binaryData" not in config_map and "MADEUP" not in text + errors
    assert set(config_map["data"]) == {"train.py", *(f"project_{name}" for name in HARMLESS)}
    for name in credentials:
        assert f"{Path('project', name)} is left out" in errors
    assert errors.count("--secret-env") == len(credentials)


@pytest.mark.parametrize(
    "words, content",
    [
        ("--file project/deploy.pem train.py", PEM),
        ("--file project/.env train.py", "TOKEN=MADEUP"),
        ("--file project train.py", f"login('{HF_TOKEN}')"),
        ("project/code.py", "PASSWORD = 'MADEUP123'"),
    ],
)
def test_a_credential_in_code_or_in_a_named_file_is_refused(cli, words, content):
    (name,) = [word for word in words.split() if "/" in word] or ["project/code.py"]
    write_files(".", {name: f"\n{content}"})
    code, text, errors = send(cli, *words.split())
    assert (code, text, errors.count("\n")) == (2, "", 1) and "MADEUP" not in errors
    assert "on line 2" in errors and "--secret-env" in errors


def test_a_file_that_is_only_named_like_a_credential_can_be_sent_by_name(cli):
    write_files("project", {"answers.key": "ANSWERS"})
    _, text, errors = send(cli, "--file", "project", "--file", "project/answers.key", "train.py")
    assert "ANSWERS" in text and "left out" not in errors


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_a_link_does_not_disguise_a_credential(cli):
    write_files(".", {"home/.netrc": "machine a login b password MADEUP", "project/a.txt": ""})
    Path("project/logins").symlink_to("../home/.netrc")
    code, text, _ = send(cli, "--file", "project", "train.py")
    assert code == 0 and "MADEUP" not in text


def test_none_of_our_scripts_is_mistaken_for_a_credential():
    found = {path.name: credential_in(path, path.read_bytes()) for path in SCRIPTS.rglob("*.py")}
    assert found and not any(found.values()), found
