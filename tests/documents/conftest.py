import pytest

from tests.helpers import byte_tokenizer, ridge
from ttt.documents.absorbing import Absorber
from ttt.documents.prior import prior_of


@pytest.fixture(scope="session")
def absorber():
    model, tokenizer = ridge(), byte_tokenizer()
    return Absorber(model, tokenizer, prior_of(model, tokenizer))
