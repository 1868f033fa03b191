"""Measure a slide deck in the browser, and list its problems."""

from ddp_tutorial.course.slides.outline import PREDICT

MIN_FONT_SIZE = 18
LABEL_SIZE = 10 * 100 / 72  # 10 points, in pixels, at the 100 dpi of a figure in the book.

MEASURE_SLIDE = """() => {
    const slide = Reveal.getCurrentSlide(), sheet = slide.querySelector(".sheet");
    const texts = document.createTreeWalker(sheet, NodeFilter.SHOW_TEXT), sizes = [], boxes = [];
    while (texts.nextNode()) {
        const parent = texts.currentNode.parentElement, range = new Range();
        if (!texts.currentNode.data.trim() || !parent.checkVisibility()) continue;
        range.selectNode(texts.currentNode);
        sizes.push(parseFloat(getComputedStyle(parent).fontSize) * Reveal.getScale());
        boxes.push(range.getBoundingClientRect());
    }
    const images = [...sheet.querySelectorAll("img")];
    boxes.push(...images.map(image => image.getBoundingClientRect()));
    const scale = image => {
        const box = image.getBoundingClientRect();
        const aspect = image.naturalWidth / image.naturalHeight;
        const pageWidth = parseFloat(image.parentElement.style.getPropertyValue("--width"));
        return Math.min(box.width, box.height * aspect) / pageWidth;
    };
    return {
        heading: sheet.querySelector(":scope > :is(h1, h2):first-child")?.innerText,
        font_size: Math.min(...sizes),
        cut: sheet.scrollHeight > sheet.clientHeight || sheet.scrollWidth > sheet.clientWidth
            || boxes.some(box => box.top < 0 || box.bottom > innerHeight || box.right > innerWidth),
        broken: images.some(image => !image.naturalWidth),
        figures: [...sheet.querySelectorAll("figure img")].map(scale),
        quoted: [...sheet.querySelectorAll(".quoted")].map(block => (
            {kind: block.classList[1], cell: +block.dataset.cell, text: block.textContent}
        )),
        notes: slide.querySelector(".notes").textContent.trim(),
    };
}"""


def measure_slides(page, deck):
    """Step through the deck with the right arrow key, and measure each slide."""
    page.goto(deck.absolute().as_uri())
    page.wait_for_function("document.querySelector('.sheet').style.fontSize")
    slides = []
    for _ in range(page.evaluate("Reveal.getTotalSlides()")):
        slides.append(page.evaluate(MEASURE_SLIDE))
        page.keyboard.press("ArrowRight")
    return slides


def slide_problems(slide):
    if not slide["heading"]:
        yield "has no heading"
    if not slide["notes"]:
        yield "has no notes"
    if slide["cut"]:
        yield "is cut off"
    if slide["broken"]:
        yield "has an image that does not load"
    if slide["font_size"] < MIN_FONT_SIZE:
        yield f"has text of {slide['font_size']:.1f} px"
    for scale in slide["figures"]:
        if scale * LABEL_SIZE < MIN_FONT_SIZE:
            yield f"has a figure with labels of {scale * LABEL_SIZE:.1f} px"


def predict_problems(slide, following):
    """A Predict's answer is the output or assert of a later cell. It belongs on the next slide."""
    for asked in (block["cell"] for block in slide["quoted"] if block["kind"] == "predict"):
        for block in slide["quoted"]:
            gives_away = block["kind"] in ("output", "figure") or "assert " in block["text"]
            if block["cell"] > asked and gives_away:
                yield "shows a Predict with its answer"
        if not any(block["cell"] > asked for block in following["quoted"]):
            yield "has a Predict that the next slide does not answer"


def deck_problems(slides, notebook):
    problems = [
        f"slide {number} ({slide['heading']}) {problem}"
        for number, (slide, following) in enumerate(zip(slides, [*slides[1:], {"quoted": []}]), 1)
        for problem in (*slide_problems(slide), *predict_problems(slide, following))
    ]
    asked = sum(block["kind"] == "predict" for slide in slides for block in slide["quoted"])
    in_the_lesson = sum(len(PREDICT.findall(cell.source)) for cell in notebook.cells)
    if asked != in_the_lesson:
        problems.append(f"the deck has {asked} of the lesson's {in_the_lesson} Predicts")
    return problems
