"""Each building block against torch's own, or against the plain version of its fast path."""

import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import adaptive_avg_pool1d, conv1d, cross_entropy, linear

from flipdial.models import softmax
from flipdial.models.block import MaskedLayers
from flipdial.models.gaussian import Gaussian
from flipdial.models.layout import newest_first
from flipdial.models.maps import resized
from flipdial.models.vectors import WordConvolution
from flipdial.models.whiten import Whiten
from flipdial.models.words import TiedWords

SENTENCES = torch.tensor([[4, 5, 0, 0], [0, 0, 0, 0], [6, 2, 3, 8], [7, 0, 0, 0]])
UP_TO_FIRST_PAD = torch.tensor([[1, 1, 1, 0], [1, 0, 0, 0], [1, 1, 1, 1], [1, 1, 0, 0]])


@pytest.fixture(autouse=True)
def seeded_with_small_chunks(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(softmax, "CPU_LOGITS", 27)
    monkeypatch.setattr(softmax, "FEWEST_WORDS", 1)


def test_kl_matches_torch_distributions():
    q, p = (Gaussian(torch.randn(5, 7), torch.randn(5, 7)) for _ in range(2))
    expected = kl_divergence(*(Normal(each.mean, (each.log_variance / 2).exp()) for each in (q, p)))
    torch.testing.assert_close(q.kl(p), expected)


def test_samples_have_the_gaussians_mean_and_variance():
    samples = Gaussian(torch.tensor([[3.0]]), torch.tensor([[4.0]]).log()).sample(torch.randn(1, 20_000, 1))
    assert (samples.mean().item(), samples.var().item()) == pytest.approx((3, 4), rel=0.04)


@pytest.mark.parametrize("score_padding", [False, True])
def test_the_chunked_loss_and_its_gradients_equal_the_plain_ones(score_padding):
    words, states = TiedWords(9, 6, score_padding), torch.randn(4, 4, 6, requires_grad=True)
    plain = cross_entropy(linear(states, words.weight, words.bias).mT, SENTENCES, reduction="none")
    plain = (plain if score_padding else plain * UP_TO_FIRST_PAD).sum(dim=1)
    fast, inputs = words.total_cross_entropy(states, SENTENCES), [states, words.weight, words.bias]
    torch.testing.assert_close(torch.autograd.grad(3 * fast, inputs), torch.autograd.grad(3 * plain.sum(), inputs))
    torch.testing.assert_close(fast, plain.sum())
    with torch.no_grad():
        torch.testing.assert_close(words.total_cross_entropy(states, SENTENCES), plain.sum())
        torch.testing.assert_close(words.cross_entropy(states, SENTENCES), plain)


@torch.no_grad()
def test_likelihood_weighting_equals_scoring_each_option_under_each_sample():
    words, states = TiedWords(9, 6, score_padding=False), torch.randn(2, 5, 4, 6)
    options = torch.stack([SENTENCES, SENTENCES.flip(0)])
    plain = [
        [
            torch.stack([(-words.cross_entropy(sample, option)).exp() for sample in samples]).mean().log()
            for option in row
        ]
        for samples, row in zip(states, options, strict=True)
    ]
    torch.testing.assert_close(words.log_likelihood(states, options), torch.tensor(plain))


def test_generated_text_ends_at_the_first_pad_and_is_never_the_unknown_word():
    words = TiedWords(4, 4, score_padding=False)
    words.weight.data = torch.eye(4)
    states = torch.tensor([[0, 0, 0, 9], [0, 9, 5, 0], [9, 0, 0, 0], [0, 0, 9, 0.0]])
    assert words.most_likely(states).tolist() == [3, 2, 0, 0]


def test_the_packed_word_convolution_equals_a_padded_one():
    read, words = WordConvolution(6, 5, grounded=False), TiedWords(9, 6, score_padding=False)
    padded = words(torch.nn.functional.pad(SENTENCES, (1, 1))).mT
    plain = conv1d(padded, read.kernel.weight.view(5, 3, 6).mT, read.kernel.bias).relu() * (SENTENCES != 0)[:, None]
    torch.testing.assert_close(read(SENTENCES.view(2, 2, 4), words, None).flatten(0, 1), plain.amax(dim=2))


@pytest.mark.parametrize("width", [0, 12])
@pytest.mark.parametrize("layers", [1, 8, 10])
def test_no_masked_layer_sees_a_later_position(layers, width):
    masked = MaskedLayers(12, layers, width).eval()
    reach = torch.autograd.functional.jacobian(masked, torch.randn(1, 20, 12)).abs().sum(dim=(0, 2, 3, 5))
    assert not reach.triu(diagonal=1).any()
    assert reach.tril(diagonal=-1).any()


def test_history_is_newest_first_and_holds_nothing_later():
    entries = torch.tensor([[10, 11, 12, 13]])
    assert newest_first(entries, torch.tensor([0, 1, 3]), 2).tolist() == [[[0, 0], [10, 0], [12, 11]]]


def test_whitened_features_are_centred_and_uncorrelated():
    features, whiten = torch.randn(500, 3) @ torch.randn(3, 20) + 5, Whiten(20, 3)
    whiten.fit(features)
    torch.testing.assert_close(whiten(features).mean(dim=0), torch.zeros(3), atol=1e-4, rtol=0)
    torch.testing.assert_close(whiten(features).T.corrcoef(), torch.eye(3), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("before", "after"), [(15, 64), (64, 15), (64, 64)])
def test_resizing_is_adaptive_average_pooling(before, after):
    words = torch.randn(2, 3, before)
    torch.testing.assert_close(resized(words, after), adaptive_avg_pool1d(words, after))
