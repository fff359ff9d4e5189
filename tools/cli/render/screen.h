/* Text that fills the terminal, scrolls, and is laid out again when the window changes. */
#ifndef TOOLS_CLI_RENDER_SCREEN_H
#define TOOLS_CLI_RENDER_SCREEN_H

#include "tools/cli/common.h"

/* Zero the rest. */
struct screen {
	void (*print)(FILE *out, size_t width, const void *content);
	void *terminal;
	int first_line;
};

int screen_open(struct screen *screen);
void screen_close(struct screen *screen);

/* Show `content` for so long. False if the user has asked to stop. */
bool screen_show(struct screen *screen, const void *content, double seconds);

#endif
