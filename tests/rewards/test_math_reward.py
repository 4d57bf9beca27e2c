"""The maths reward, on answers in the forms that public datasets use. The pairs are model-labelled."""

import pytest

from realsys.rewards import math_equality
from realsys.rewards.builtin import Math

# A line has the dataset's answer, then boxed answers that equal it, and after `|||` some that don't.
TABLE = r"""
72 || 72 || 72.0 || 72. || \text{72} || x = 72 || 72 \text{ clips} || 72 clips || \frac{144}{2} ||| 27 || 720 || -72 || 72.01 || 7 2
033 || 33 || 033 ||| 330 || 3
000 || 0 ||| 1
1,000 || 1000 || 1{,}000 || 1\,000 || 10^3 ||| 1 || 1.000 || 100
10,\!080 || 10080 || 10,080 ||| 10 || 80 || 10800
1,234,567 || 1234567 ||| 1234568
\$18.90 || 18.9 || \$18.90 || 18.90 \text{ dollars} ||| 18.09 || 19 || 18.90 \text{ cents or more}
-7 || -7 || −7 || -\frac{14}{2} ||| 7
\frac{1}{2} || 0.5 || .5 || 1/2 || \dfrac12 || \tfrac{2}{4} || 50\% || 2^{-1} ||| 2 || 0.51 || -\frac12 || 0.5000001
\frac{1}{3} || 1/3 || 0.\overline{3} || 0.333333333333 ||| 0.33 || 0.3333 || 0.333333333334
0.1\overline{6} || \frac16 ||| 0.16
-\frac{35}{9} || \frac{-35}{9} || -35/9 ||| \frac{35}{9} || -\frac{9}{35}
1\frac{4}{5} || \frac95 || 1.8 || 1 4/5 ||| \frac45 || 14/5
137 \frac{1}{2} || 137.5 ||| 68.5
2\sqrt{3} || \sqrt{12} || 2\sqrt3 || 2√3 ||| 2 || 3\sqrt{2} || 3.46 || 3.464102
\frac{\sqrt{2}}{2} || \frac{1}{\sqrt2} ||| \sqrt2 || 0.707
\sqrt{3+2\sqrt2} || 1+\sqrt2 ||| 1+\sqrt3
\sqrt[3]{16} || 2\sqrt[3]{2} ||| 4
12\pi || \pi \cdot 12 || 12π || 12 pi || 12\pi \text{ cm}^2 ||| 12 || 37.7 || 24\pi
4.5e33 || 4.5 \times 10^{33} || 45\cdot10^{32} || 4.5E+33 ||| 4.5 || 4.5e32 || 4.6 \times 10^{33}
1e-7 || 0.0000001 || 10^{-7} ||| 0 || 0.0000002 || 1e-8
6.6\times10^{-34} || 6.6e-34 ||| 6.7\times10^{-34} || 0
\frac{\pi}{10^{30}} || 10^{-30}\pi ||| \frac{2\pi}{10^{30}}
2^{100} || 4^{50} || 1267650600228229401496703205376 ||| 2^{100}+1 || 1267650600228229401496703205377
2^{2023}-1 || -1+2^{2023} ||| 2^{2023}
120 || 5! || \binom{10}{3} ||| 5 || 121
52_8 || 52_{8} || (52)_8 ||| 52_9 || 53_8 || 52
4210_{5} || 4210_5 ||| 4210_6
4:30 \text{ p.m.} || 4:30 PM || \text{4:30 p.m.} || 16:30 || 4:30 ||| 2:15 \text{ p.m.} || 4:30 \text{ a.m.} || 4
10:30 || 10:30 ||| 1:03 || 20:60
3:4 || 3:4 || \frac34 ||| 4:3
east || \text{east} || East || \text{East.} ||| seat || west || teas
\text{Evelyn} || Evelyn ||| Carla
\text{no solution} || No solution ||| 0 || solution
no || \text{No} ||| on || yes
\text{even} || even ||| odd || neve
\text{(C)} || C || (C) || \textbf{(C)}\ 12 ||| B || \text{(D)} || A, C
\textbf{(B)}\ 12 || B || 12 || \text{(B) } 12 ||| C || 13 || (B) 13
90^\circ || 90 || 90^{\circ} || 90° || 90 \text{ degrees} ||| 45^\circ || 90 \text{ radians}
\frac12 || \sin 30^\circ ||| \sin 60^\circ
25\% || 25 || 0.25 || \frac14 || 25 \text{ percent} ||| 2.5 || 0.25\% || 52\%
5\text{ cm} || 5 || 5 cm || 5 \text{ centimeters} ||| 5\text{ m} || 5\text{ cm}^2 || 50
864 \mbox{ inches}^2 || 864 || 864 \text{ square inches} ||| 864 \text{ square feet} || 746496
5 || 5 \text{ months} ||| 5 \text{ million} || 5m || 5x || 5i || 5 \text{ or } 6 || 5, 6 || \pm 5 || 5 or more || x > 5
2500000 || 2.5 \text{ million} ||| 2.5
(3,-1) || \left( 3, -1 \right) || (3.0, -1) || x=3, y=-1 || (x,y)=(3,-1) ||| (-1,3) || [3,-1] || (3,-1,0) || 3
\left( 3, \frac{\pi}{2} \right) || (3,\pi/2) ||| (3,\pi)
(1,234) || (1, 234) ||| 1234
[2,5) || [2, 5) || 2 \le x < 5 || x \in [2,5) ||| (2,5) || [2,5] || 2 < x < 5
(-\infty, 0] || (-∞,0] || x \le 0 ||| (-\infty,0) || [0,\infty)
(0,9) \cup (9,36) || (9,36)\cup(0,9) ||| (0,36) || (0,9)
x \ge 3 || 3 \le x || [3,\infty) ||| x > 3 || x \le 3 || 3
1,-2 || -2, 1 || \{1,-2\} || x=1 \text{ or } x=-2 || 1 and -2 ||| 1 || -2 || 1,2 || 1,-2,3
\{1,2,3\} || \{3,2,1\} || 1,2,3 ||| \{1,2\} || 123 || (3,2,1)
1 \pm \sqrt{19} || 1-\sqrt{19}, 1+\sqrt{19} ||| 1+\sqrt{19}
(1,2), (3,4) || (3,4),(1,2) ||| (2,1),(4,3)
\emptyset || \varnothing || \{\} ||| 0
\infty || \infty || +\infty || infinity ||| -\infty
6 - 5i || -5i+6 || 6-5\mathrm{i} ||| 6+5i || 6
(-\infty,2)\cup(3,\infty) || x>3 \text{ or } x<2 ||| x<2 || x<3 \text{ or } x>2
100, 200 || 200,100 ||| 100200
ABC || \text{ABC} ||| BCA
30^\circ || \frac{\pi}{6} ||| \frac{\pi}{3}
12 || 12^{\text{th}} || \text{The answer is } 12 ||| 12 sin x
2i || (1+i)^2 ||| 2 || -2i
x^2+2x+1 || (x+1)^2 || f(x) = 1+2x+x^2 ||| (x-1)^2 || y^2+2y+1
xy || yx ||| x || x+y
2ab + c || c + 2ba ||| 2ab
0.0000001x || 10^{-7}x ||| 0.0000002x
y = 2x + 3 || y=3+2x || 2x+3 ||| y=2x-3 || y=3x+2
5x - 7y + 11z + 4 = 0 || 5x-7y+11z=-4 ||| 0 || 5x-7y+11z=4
x=5 || 5 || x = 5 ||| y=5 || x=-5
\frac{n(n+1)}{2} || \frac{n^2+n}{2} ||| \frac{n(n-1)}{2}
\log_2 8 || 3 ||| 8
\ln 4 || 2\ln 2 ||| \ln 2
e^2 || e \cdot e ||| 2e
\cot x || \frac{\cos x}{\sin x} ||| \tan x
\begin{pmatrix} 1/5 \\ -18/5 \end{pmatrix} || \begin{bmatrix} 0.2 \\ -3.6 \end{bmatrix} || (0.2, -3.6) ||| \begin{pmatrix} -18/5 \\ 1/5 \end{pmatrix}
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} || \begin{pmatrix}1&2\\3&4\\\end{pmatrix} ||| \begin{pmatrix}1&3\\2&4\end{pmatrix} || -2
$\frac{3}{4}$ || 0.75 ||| 3
$1$ or $2$ || 2, 1 ||| 2
"""  # noqa: E501, RUF001
PAIRS = [
    (answer, given, reward)
    for line in TABLE.strip().splitlines()
    for (answer, *right), wrong in [[side.split(" || ") for side in line.split(" ||| ")]]
    for reward, side in ((1, right), (0, wrong))
    for given in side
]
REPLIES = [  # the dataset's answer, a whole reply, and its reward
    (7, r"\boxed{7}. Note that the final answer is $5$", 1),
    (5, r"\boxed{7}. Note that the final answer is $5$", 0),
    (7, r"First \boxed{5}, but that is wrong: \boxed{7}", 1),
    (5, r"First \boxed{5}, but that is wrong: \boxed{7}", 0),
    (5, r"\boxed{5} \boxed{6} \boxed{7}", 0),
    ("2, 3", r"The roots are $\boxed{3}$ and $\boxed{2}$.", 1),
    (7, r"\boxed{7}, in \boxed{} as asked", 1),
    (7, r"\boxed{7}, or rather \boxed{\frac{7", 0),
    (7, r"$\boxed 7$", 1),
    (7, r"\fbox{7}", 1),
    (7, r"\boxed{\boxed{7}}", 1),
    (7, r"\boxed{?} 7", 0),
    (34, "We add 30 and 4.\nAnswer: 34", 1),
    (34, "**Answer:** $34$\n\nThis took 2 steps.", 1),
    (34, "The answer is 34. It took 2 steps.", 1),
    (34, "The answer is 34 or 35.", 0),
    (18, "The answer is 18 dollars, since 9*2=18 and she had 16 eggs.", 1),
    (16, "The answer is 18 dollars, since 9*2=18 and she had 16 eggs.", 0),
    (72, "The answer is **72** clips over 2 months.", 1),
    (2, "The answer is **72** clips over 2 months.", 0),
    (2, "The answer is 2 over 3.", 0),
    (34, "Of 5 ways, <answer> 34 </answer> in 2 steps", 1),
    (34, "**34**", 1),
    (34, "The answer is not 34", 0),
    (1200, "In all she pays $1,200.", 1),
    (0.5, r"So the chance is $\frac{1}{2}$.", 1),
    (0.5, "So the chance is 50%.", 1),
    (5, "So there are 5 million.", 0),
    (5, "So it is $5m$ in all", 0),
    (4.5e33, "The mass comes to 4.5e33 grams", 1),
    (4.5, "The mass comes to 4.5e33 grams", 0),
    (1e-7, "It comes to 0.0000002 in all", 0),
    (-3, "So x is -3", 1),
    (3, "So x is -3", 0),
    ("east", "She turns twice. The answer is east.", 1),
    (27.0, "27", 1),
    (0.1 + 0.2, "0.3", 1),
    (1 / 3, r"\boxed{\frac13}", 1),
    (float("nan"), "0", None),
    (["1/2", "2"], r"\boxed{2}", 1),
    (r"<think>\boxed{3}</think>Thus $x=\boxed{4}$, in 2 steps.", r"\boxed{4}", 1),
    (7, "word " * 100_000 + "so it is 7", 1),
    (7, r"\boxed{" * 2_000, 0),
    (7, r"\boxed{\frac{1}{0}}", 0),
]


def test_boxed_answers_equal_only_their_values():
    assert sum(reward for *_, reward in PAIRS) > 100 < sum(not reward for *_, reward in PAIRS)
    assert [pair for pair in PAIRS if Math()(f"So $\\boxed{{{pair[1]}}}$.", {"answer": pair[0]}) != pair[2]] == []


def test_the_final_answer_is_found_in_a_reply():
    assert [(x, reply[:80]) for x, reply, reward in REPLIES if Math()(reply, {"answer": x}) != reward] == []


@pytest.mark.parametrize("given", ["9^{9^{9^9}}", "(10^{10})!", "(" * 400 + "8" + ")" * 400], ids=len)
def test_an_answer_that_cannot_be_computed_is_wrong(given, monkeypatch):
    monkeypatch.setattr(math_equality, "SECONDS", 0.2)
    assert Math()(f"\\boxed{{{given}}}", {"answer": 7}) == 0
