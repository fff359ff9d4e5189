/* The progress bar. */
#include "cli/render/render.h"

#define FIRST_DELAY 0.25
#define REDRAW_DELAY 0.1
#define BAR_CELLS 30

static struct {
	const char *label; /* NULL if there is no one to show it to */
	enum progress_unit unit;
	double next_draw;
	bool drawn;
} bar;

bool owns_terminal(void)
{
	pid_t foreground = tcgetpgrp(STDERR_FILENO);

	return isatty(STDERR_FILENO) && (foreground < 0 || foreground == getpgrp());
}

void progress_begin(const char *label, enum progress_unit unit)
{
	bar.label = owns_terminal() ? label : NULL;
	bar.unit = unit;
	bar.next_draw = seconds_now() + FIRST_DELAY;
}

static struct short_text amount_text(uint64_t amount)
{
	return bar.unit == PROGRESS_BYTES ? size_text(amount) : short_format("%" PRIu64, amount);
}

void progress_show(uint64_t done, uint64_t total)
{
	if (!bar.label || seconds_now() < bar.next_draw)
		return;

	double fraction = total ? MIN((double)done / (double)total, 1) : 0;
	const char *unit = bar.unit == PROGRESS_MESSAGES ? " messages" : "";
	char cells[BAR_CELLS + 1] = "";

	memset(cells, '#', (size_t)(fraction * BAR_CELLS));
	if (total)
		fprintf(stderr, "\r%s [%-*s] %3.0f%%  %s of %s%s\033[K", bar.label, BAR_CELLS,
			cells, 100 * fraction, amount_text(done).text, amount_text(total).text,
			unit);
	else
		fprintf(stderr, "\r%s %s%s\033[K", bar.label, amount_text(done).text, unit);
	bar.drawn = true;
	bar.next_draw = seconds_now() + REDRAW_DELAY;
}

void progress_clear(void)
{
	if (bar.drawn)
		fputs("\r\033[K", stderr);
	bar.drawn = false;
}
