"""The colours of every picture. They are Okabe and Ito's, which people with any colour vision can tell apart."""

from torchflops.names import PRECISIONS

BLUE, ORANGE, GREEN, VERMILION, SKY, PINK, GREY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#56B4E9",
    "#CC79A7",
    "#8A8A8A",
)
OF_PRECISION = dict(zip(PRECISIONS, ("#000000", VERMILION, ORANGE, SKY, BLUE, GREEN, "#8C6D00", PINK), strict=True))
