"""What a room sees of a deck, measured in the browser."""

from ddp_tutorial.course.slides.outline import PREDICT

SMALLEST_TYPE = 18
LABELS_ON_A_PAGE = 10 * 100 / 72  # 10 points, at the 100 dots an inch of a figure on a page.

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
    const pictures = [...sheet.querySelectorAll("img")];
    boxes.push(...pictures.map(picture => picture.getBoundingClientRect()));
    const enlargement = picture => {
        const box = picture.getBoundingClientRect();
        const shape = picture.naturalWidth / picture.naturalHeight;
        const onAPage = parseFloat(picture.parentElement.style.getPropertyValue("--width"));
        return Math.min(box.width, box.height * shape) / onAPage;
    };
    return {
        heading: sheet.querySelector(":scope > :is(h1, h2):first-child")?.innerText,
        type: Math.min(...sizes),
        fitted: parseFloat(sheet.style.fontSize),
        cut: sheet.scrollHeight > sheet.clientHeight || sheet.scrollWidth > sheet.clientWidth
            || boxes.some(box => box.top < 0 || box.bottom > innerHeight || box.right > innerWidth),
        broken: pictures.some(picture => !picture.naturalWidth),
        figures: [...sheet.querySelectorAll("figure img")].map(enlargement),
        quoted: [...sheet.querySelectorAll(".quoted")].map(block => (
            {kind: block.classList[1], cell: +block.dataset.cell, text: block.textContent}
        )),
        notes: slide.querySelector(".notes").textContent.trim(),
    };
}"""


def measure_slides(page, deck, on_slide=lambda number: None):
    """Goes through the deck as a speaker does, with the right arrow key."""
    page.goto(deck.absolute().as_uri())
    page.wait_for_function("document.querySelector('.sheet').style.fontSize")
    slides = []
    for number in range(1, page.evaluate("Reveal.getTotalSlides()") + 1):
        slides.append(page.evaluate(MEASURE_SLIDE))
        on_slide(number)
        page.keyboard.press("ArrowRight")
    return slides


def faults_of_a_slide(slide):
    if not slide["heading"]:
        yield "has no heading"
    if not slide["notes"]:
        yield "has no notes"
    if slide["cut"]:
        yield "is cut off"
    if slide["broken"]:
        yield "has a picture that does not load"
    if slide["type"] < SMALLEST_TYPE:
        yield f"has text of {slide['type']:.1f} px"
    for enlargement in slide["figures"]:
        if enlargement * LABELS_ON_A_PAGE < SMALLEST_TYPE:
            yield f"has a figure with labels of {enlargement * LABELS_ON_A_PAGE:.1f} px"


def faults_of_a_predict(slide, following):
    """What a later cell shows, or asserts, is the answer."""
    for asked in (block["cell"] for block in slide["quoted"] if block["kind"] == "predict"):
        for block in slide["quoted"]:
            gives_away = block["kind"] in ("output", "figure") or "assert " in block["text"]
            if block["cell"] > asked and gives_away:
                yield "shows a Predict with its answer"
        if not any(block["cell"] > asked for block in following["quoted"]):
            yield "has a Predict that the next slide does not answer"


def faults_of_a_deck(slides, notebook):
    faults = [
        f"slide {number} ({slide['heading']}) {fault}"
        for number, (slide, following) in enumerate(zip(slides, [*slides[1:], {"quoted": []}]), 1)
        for fault in (*faults_of_a_slide(slide), *faults_of_a_predict(slide, following))
    ]
    asked = sum(block["kind"] == "predict" for slide in slides for block in slide["quoted"])
    in_the_lesson = sum(len(PREDICT.findall(cell.source)) for cell in notebook.cells)
    if asked != in_the_lesson:
        faults.append(f"the deck has {asked} of the lesson's {in_the_lesson} Predicts")
    return faults
