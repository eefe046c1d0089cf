import pytest

TENANTS = """
version: 1
tenants:
  operator: {keys: [operator-key], operator: true}
  bulk: {keys: [bulk-key], requests_per_minute: 1}
"""


@pytest.fixture
def tenants_file(tmp_path):
    path = tmp_path / "tenants.yaml"
    path.write_text(TENANTS)
    return path
