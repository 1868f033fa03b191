"""Recognising private keys and credentials in the files that a job would send."""

import re
from pathlib import Path

CREDENTIAL_NAME = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)[-\w]*"
    r"|.*\.(key|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|env|kubeconfig)"
    r"|\.env\..*|[._]?(netrc|pgpass|pypirc|npmrc|htpasswd|s3cfg|dockercfg)|rclone\.conf"
    r"|(.*[-_.])?(credentials?|creds|secrets?|passwords?|token|api[-_]?keys?|kubeconfig)"
    r"(\.(json|ya?ml|toml|ini|cfg|conf|txt|csv|db|pickle))?",
    re.IGNORECASE,
)
CREDENTIAL_FOLDERS = {".ssh", ".aws", ".kube", ".gnupg", ".docker", "secrets", "credentials"}
CONFIG_SUFFIXES = {"", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".env", ".sh"}

KNOWN_FORMATS = {
    "a private key": (
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+[\w+/]"
        r"|PuTTY-User-Key-File-\d|AGE-SECRET-KEY-1\w{50}|client-key-data: *\w"
    ),
    "an access token": (
        r"\b(hf_[A-Za-z0-9]{34}\b"  # Hugging Face
        r"|gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{40}|glpat-[-\w]{20}"  # GitHub and GitLab
        r"|(AKIA|ASIA)[A-Z2-7]{16}\b|AIza[-\w]{35}|ya29\.[-\w]{30}"  # AWS and Google
        r"|wandb_v1_\w{40}|sk-[-\w]{40}|xox[abprs]-\d[-\w]{20}|pypi-AgE[-\w]{40}"
        r"|eyJ[-\w]{10,200}\.eyJ[-\w]{10})"  # A JSON Web Token
    ),
    "a URL with a password": r"://[-\w.%]{1,99}:(?!(?i:pass|secret|token))[-\w.%!~+=]{1,200}@\w",
}
# A tokenizer's eos_token or pad_token is no secret, so a token's name must say what it opens.
ASSIGNMENT = (
    r"(?i)(password|passwd|secret|(api|access|account|private|secret)[-_]?key"
    r"|(api|access|auth|refresh|session|hf|hub|github)[-_]?token|(?<![-\w])(token|auth))"
    r"[\"']? *[:=] *"
)
# In code, only a string with letters and digits counts. In a config file, any literal value does.
SECRET_IN_CODE = ASSIGNMENT + r"[\"'](?=[^\s\"']{0,99}\d)(?=\d*[a-z])[^\s\"'{}<>$]{6,200}[\"']"
NOT_A_SECRET = r"(null|none|true|false|[\d.]+)\b|[-\w.]+:\w"  # The last is secret_env's SECRET:KEY.
SECRET_IN_CONFIG = ASSIGNMENT + rf"[\"']?(?!{NOT_A_SECRET})" + r"[^\s\"'{}<>\[\]$,#]{4}"


def is_named_like_a_credential(path: Path) -> bool:
    """Judge by the file's name and its folder's. For a symbolic link, judge its target too."""
    if path.suffix == ".py":  # secrets.py is a module, so only its content can tell.
        return False
    return any(
        CREDENTIAL_NAME.fullmatch(each.name) or each.parent.name in CREDENTIAL_FOLDERS
        for each in (path, path.resolve())
    )


def credential_in(path: Path, content: bytes) -> str | None:
    """Say what kind of credential the file holds and on which line, but never its value."""
    text = content.replace(b"\0", b"").decode(errors="replace")  # This reads UTF-16 too.
    assigned = SECRET_IN_CONFIG if path.suffix.lower() in CONFIG_SUFFIXES else SECRET_IN_CODE
    for kind, pattern in (KNOWN_FORMATS | {"a password or key": assigned}).items():
        if match := re.search(pattern, text, re.ASCII):
            line = text.count("\n", 0, match.start()) + 1
            return f"{kind} on line {line}"
    return None
