"""Figures from the FlipDial paper (Massiceti et al., CVPR 2018, Tables 3 to 6), measured on VisDial v0.9."""

from flipdial.evaluation.results import Row

_RANKING = ("mr", "mrr", "r1", "r5", "r10")
_BLOCK = ("ce", "kld", "question_relevance", "dispersion")

_FIGURES: dict[tuple[str, str], tuple[float, ...]] = {
    ("MN-QIH-G", "likelihood"): (17.06, 0.5259, 0.4229, 0.6285, 0.6888),
    ("A", "lw"): (23.87, 0.4220, 0.3048, 0.5378, 0.5752),
    ("A", "elbo"): (20.38, 0.4549, 0.3408, 0.5618, 0.6111),
    ("MN-QIH-G", "w2v"): (31.31, 0.2215, 0.1601, 0.2242, 0.3476),
    ("A", "w2v"): (25.65, 0.3227, 0.2588, 0.3343, 0.4775),
    ("A", "w2v-recon"): (15.36, 0.4952, 0.4177, 0.5467, 0.6690),
    ("B", "w2v-true-history"): (28.45, 0.2927, 0.2350, 0.2911, 0.4229, 18.87, 4.36, 0.4374, 2.68),
    ("B", "w2v-own-history"): (30.57, 0.2188, 0.1606, 0.2088, 0.3537, 25.10, 4.02, 0.4118, 2.42),
    ("B_AR8", "w2v-true-history"): (25.87, 0.3553, 0.2940, 0.3679, 0.5119, 15.11, 2.53, 0.4703, 4.30),
    ("B_AR8", "w2v-own-history"): (29.10, 0.2864, 0.2252, 0.2901, 0.4843, 25.70, 2.21, 0.3885, 3.47),
    ("B_AR10", "w2v-true-history"): (26.30, 0.3422, 0.2800, 0.3534, 0.5054, 16.04, 1.89, 0.4708, 4.84),
    ("B_AR10", "w2v-own-history"): (29.15, 0.2869, 0.2268, 0.2897, 0.4698, 24.77, 1.81, 0.4058, 2.85),
    ("B", "two-way-block"): (31.18, 4.34, 0.4931, 14.20),
    ("B", "two-way-iterative"): (25.40, 4.01, 0.4091, 1.86),
    ("B_AR8", "two-way-block"): (28.81, 2.54, 0.4878, 31.50),
    ("B_AR8", "two-way-iterative"): (26.60, 2.29, 0.3884, 2.39),
    ("B_AR10", "two-way-block"): (28.49, 1.89, 0.4927, 44.34),
    ("B_AR10", "two-way-iterative"): (24.93, 1.80, 0.4101, 2.35),
}


def published_rows() -> list[Row]:
    return [
        {
            "model": model,
            "protocol": protocol,
            "oracle": protocol == "w2v-recon",
            "metrics": dict(
                zip(_BLOCK if protocol.startswith("two-way") else _RANKING + _BLOCK, figures, strict=False)
            ),
        }
        for (model, protocol), figures in _FIGURES.items()
    ]
